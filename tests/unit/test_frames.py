"""The frames that amqpmgr reads and writes itself, held against pika's parser."""

import copy
import dataclasses
import pickle
import random
import struct
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pika import BasicProperties, data, exceptions, frame
from pika.spec import Basic

from amqpmgr import Message
from amqpmgr.brokers.rabbitmq import frames, tables
from amqpmgr.brokers.rabbitmq.deliveries import read_properties
from amqpmgr.brokers.rabbitmq.properties import ReceivedProperties, for_republishing
from amqpmgr.message.headers import text
from amqpmgr.message.message import defer_headers
from tests.support.fields import RawHeaders, entry, nested, sized

SIZES = {"V": 0, "tbB": 1, "Uus": 2, "Iif": 4, "D": 5, "LldT": 8}
WORDS = st.text(max_size=4).map(str.encode) | st.binary(max_size=4)
SCALARS = st.one_of(
    *(
        st.binary(min_size=size, max_size=size).map(kind.encode().__add__)
        for kinds, size in SIZES.items()
        for kind in kinds
    ),
    st.builds(sized, st.sampled_from([b"S", b"x"]), WORDS),
    st.sampled_from([b"f\x7f\xc0\0\0", b"d\x7f\xf0" + bytes(6), b"T" + bytes(7) + b"\1"]),
)


def table_of(values):
    return st.lists(st.builds(entry, WORDS, values), max_size=4).map(b"".join)


VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: sized(b"A", b"".join(items)))
        | table_of(inner).map(lambda table: sized(b"F", table))
    ),
    max_leaves=5,
)
TABLES = table_of(VALUES)
SHORT, OCTET = WORDS.map(lambda word: entry(word, b"")), st.binary(min_size=1, max_size=1)
FIELDS = [SHORT, SHORT, TABLES.map(lambda table: sized(b"", table)), OCTET, OCTET, *[SHORT] * 4]
FIELDS += [st.binary(min_size=8, max_size=8), *[SHORT] * 4]


def joined(fields):
    flags = sum(0x8000 >> number for number, field in enumerate(fields) if field is not None)
    return struct.pack(">H", flags) + b"".join(filter(None, fields))


PROPERTIES = st.tuples(*(st.none() | field for field in FIELDS)).map(joined)


def shown(value):
    """Tells types apart, and takes NaN for equal to itself."""
    if isinstance(value, dict):
        return {name: shown(item) for name, item in value.items()}
    return list(map(shown, value)) if isinstance(value, list) else (type(value), repr(value))


def encoded(properties):
    return b"".join(properties.encode())


@given(TABLES)
def test_a_table_has_the_values_that_pika_gives(table):
    expected = shown(data.decode_table(sized(b"", table), 0)[0])
    assert shown(tables.decode_table(table)) == expected
    assert b"".join(kept for _, _, kept in tables.entries(table)) == table


@given(PROPERTIES)
def test_properties_are_read_as_pika_reads_them(raw):
    expected, ours = BasicProperties().decode(raw), ReceivedProperties.from_bytes(raw)
    assert shown({name: getattr(ours, name) for name in vars(expected)}) == shown(vars(expected))
    table = read_properties(message := Message(b""), raw)
    assert shown(tables.decode_table(table)) == shown(expected.headers or {})
    assert message.priority == expected.priority
    for name in ("content_type", "content_encoding", "message_id", "correlation_id", "reply_to"):
        assert getattr(message, name) == text(getattr(expected, name))


@given(PROPERTIES)
def test_a_copy_keeps_the_bytes_of_each_header(raw):
    properties = ReceivedProperties.from_bytes(raw)
    assert sorted(encoded(properties)) == sorted(raw)  # only a repeated name may move
    again = encoded(for_republishing(properties, {"amqpmgr-attempt": 2}))
    assert BasicProperties().decode(again).headers["amqpmgr-attempt"] == 2
    for _, _, kept in tables.entries(read_properties(Message(b""), raw)):
        assert kept in again


@given(PROPERTIES)
def test_whatever_pika_has_decoded_can_be_encoded_again(raw):
    decoded = BasicProperties().decode(raw)
    again = BasicProperties().decode(encoded(ReceivedProperties.from_pika(decoded)))
    assert repr(vars(again)) == repr(vars(decoded))


@pytest.mark.parametrize("value", [nested(40), nested(5000), b"?what", b"I\0", b""], ids=len)
def test_a_value_that_cannot_be_decoded_is_given_as_bytes(value):
    entries = [entry(b"a", b"b\1"), entry(b"odd", value)]
    assert tables.decode_table(b"".join(entries)) == {"a": 1, "odd": value}
    properties = ReceivedProperties.from_bytes(encoded(RawHeaders(entries)))
    again = ReceivedProperties.from_bytes(encoded(for_republishing(properties, {"n": 2})))
    assert again.headers == {"a": 1, "odd": value, "n": 2}


def framed(kind, channel, payload):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def frames_of(channel, method, properties, body, room):
    header = framed(2, channel, struct.pack(">HHQ", 60, 0, len(body)) + properties)
    pieces = (framed(3, channel, body[at : at + room]) for at in range(0, len(body), room))
    return [frame.Method(channel, method).marshal(), header, *pieces]


def random_stream(chance):
    """Returns the frames of three channels, mixed. Nobody receives those of channel 3."""
    channels = {1: [], 2: [], 3: []}
    for tag in range(1, 16):
        channel, flag = chance.choice([1, 1, 1, 2, 3]), chance.random() < 0.1
        route = chance.choice([("", "q")] * 4 + [("é", b"\xff")])
        method = chance.choice(
            [Basic.Deliver(chance.choice("aaab"), tag << 30, flag, *route)] * 6
            + [Basic.GetOk(tag, flag, *route, 7), Basic.Return(312, "NO_ROUTE", *route)]
        )
        properties = encoded(BasicProperties(message_id=chance.choice([None, "\xce" * tag])))
        body = chance.choice([b"", b"\xce", framed(8, 0, b""), chance.randbytes(30)])
        channels[channel] += frames_of(channel, method, properties, body, chance.choice([9, 99]))
        if chance.random() < 0.1:
            channels[channel].append(frame.Method(channel, Basic.QosOk()).marshal())
    stream, channel = [], 1
    while waiting := [number for number, rest in channels.items() if rest]:
        if channel not in waiting or chance.random() < 0.1:
            channel = chance.choice(waiting)
        stream.append(channels[channel].pop(0))
        if chance.random() < 0.04:
            stream.append(frame.Heartbeat().marshal())
    return stream


def read_by_pika(stream):
    events, begun = [], {}
    for raw in stream:
        parsed = frame.decode_frame(raw)[1]
        channel = parsed.channel_number
        if channel in (0, 3) or isinstance(getattr(parsed, "method", None), Basic.QosOk):
            events.append(raw)
            continue
        begun.setdefault(channel, []).append(parsed)
        first, *content = begun[channel]
        body = b"".join(piece.fragment for piece in content[1:])
        if content and len(body) == content[0].body_size:
            method = begun.pop(channel) and first.method
            to = channel, method.INDEX, getattr(method, "consumer_tag", "").encode()
            marks = getattr(method, "delivery_tag", 0), getattr(method, "redelivered", False)
            route = method.exchange, method.routing_key
            events.append((*to, *marks, *route, encoded(content[0].properties), body))
    return events


def read_by_us(chunks):
    events = []

    def find_receiver(*to):
        return None if to[0] == 3 else lambda *message: events.append((*to, *message))

    reader = frames.FrameReader(find_receiver, events.append)
    for chunk in chunks:
        reader.feed(chunk)
    return events


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_may_be_split_at_every_byte(seed):
    stream = random_stream(random.Random(seed))
    whole, expected = b"".join(stream), read_by_pika(stream)
    assert read_by_us(whole[at : at + 1] for at in range(len(whole))) == expected
    for at in range(len(whole)):
        assert read_by_us([whole[:at], whole[at:]]) == expected


def test_mixed_channels_and_heartbeats_are_read_as_pika_reads_them():
    for chance in map(random.Random, range(300)):
        stream = random_stream(chance)
        whole = b"".join(stream)
        cuts = [0, *sorted(chance.sample(range(len(whole)), chance.randrange(9))), len(whole)]
        assert read_by_us(whole[a:b] for a, b in pairwise(cuts)) == read_by_pika(stream)


def test_a_damaged_stream_is_read_the_same_with_and_without_the_shortcut():
    def outcome(chunks):
        with suppress(exceptions.InvalidFrameError, struct.error, IndexError):
            return read_by_us(chunks)

    for chance in map(random.Random, range(300)):
        whole = bytearray(b"".join(random_stream(chance)))
        whole[chance.randrange(len(whole))] = chance.choice([0, 1, 2, 3, 0xCE])
        assert outcome([bytes(whole)]) == outcome(bytes([byte]) for byte in whole)


@pytest.mark.parametrize("left_out", [1, 2])
def test_a_message_that_lacks_a_frame_is_an_error_and_is_never_skipped(left_out):
    whole = frames_of(1, Basic.Deliver("a", 1, False, "", "q"), b"\0\0", b"body", 9)
    broken = whole[:left_out] + whole[left_out + 1 :]
    with pytest.raises(exceptions.InvalidFrameError):
        read_by_us([b"".join(whole + broken + whole)])


@settings(max_examples=50)
@given(st.integers(1, 65535), st.integers(0, 2**64 - 1), st.booleans(), st.integers(0, 40))
def test_frames_are_written_as_pika_writes_them(channel, tag, flag, size):
    ack = frame.Method(channel, Basic.Ack(tag, flag)).marshal()
    assert frames.ack_frame(channel, tag, flag) == ack
    method, properties = Basic.Publish(0, "é", "key", flag), BasicProperties(priority=size)
    body = bytes(range(size))
    assert [
        frames.publish_frame(channel, "é", "key", flag),
        *frames.content_frames(channel, encoded(properties), body, frame_max=18),
    ] == [
        frame.Method(channel, method).marshal(),
        frame.Header(channel, size, properties).marshal(),
        *(frame.Body(channel, body[at : at + 10]).marshal() for at in range(0, size, 10)),
    ]


def test_a_message_with_unread_headers_is_a_plain_dataclass():
    def unread():
        del (message := Message(b"x")).headers
        defer_headers(message, tables.decode_table, entry(b"a", b"b\1"))
        return message

    plain = Message(b"x", headers={"a": 1})
    for change in (copy.copy, copy.deepcopy, dataclasses.replace, lambda same: same):
        assert change(unread()) == plain
    assert repr(unread()) == repr(plain)
    assert dataclasses.asdict(unread()) == dataclasses.asdict(plain)
    assert vars(pickle.loads(pickle.dumps(unread()))) == vars(plain)
    (changed := unread()).headers["b"] = 2
    assert changed.headers == {"a": 1, "b": 2}
    (assigned := unread()).headers = {}
    assert copy.copy(assigned).headers == {}
