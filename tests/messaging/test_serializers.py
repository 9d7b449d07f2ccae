import gzip
import pickle
import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr import Message, Reject
from amqpmgr.message.serializers import SERIALIZERS, Decoding, encode
from tests.support.waiting import wait_for

# PHP cannot tell an empty list from an empty dict.
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner, min_size=1),
    max_leaves=10,
)


@given(values, st.sampled_from(list(SERIALIZERS)))
def test_a_value_comes_back_as_it_went(value, name):
    assert Decoding(accept_pickle=True).decode(*encode(value, name)) == value


@given(st.binary(max_size=30), st.sampled_from(["json", "msgpack", "php"]))
def test_any_body_is_decoded_or_rejected(body, name):
    try:
        Decoding(name).decode(body, None)
    except Reject as error:
        assert f"not valid {name}" in str(error)  # noqa: PT017


def test_a_pickle_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(Reject, match="accept_pickle"):
        _ = Message(pickle.dumps(Trap()), content_type="application/x-python-serialize").data
    assert not (tmp_path / "ran").exists()


def test_a_php_object_becomes_a_dict():
    body = b'O:5:"Order":2:{s:2:"id";i:7;s:8:"\0*\0items";a:1:{i:0;s:2:"\xc3\xa9";}}'
    assert Decoding("php").decode(body, None) == {"id": 7, "items": ["é"]}


def test_a_worker_decodes_a_body_as_it_is_declared(mgr, broker, queue, start_worker):
    start_worker("def handle(m): print('got', ascii(m.data))")
    cases = [
        ("café".encode("latin-1"), "text/plain; charset=iso-8859-1", None),
        ('"café"'.encode("cp1252"), 'application/json;charset="windows-1252"', None),
        (gzip.compress('"café"'.encode()), "application/json", "gzip"),
        (zlib.compress("café".encode("latin-1")), "text/plain", "deflate, ISO-8859-1"),
        ('"café"'.encode(), "application/json; charset=binary", "utf-8"),
    ]
    for body, content_type, encoding in cases:
        broker.publish(queue, [body], content_type=content_type, content_encoding=encoding)
    wait_for(lambda: mgr.log("w:0").count("got 'caf\\xe9'") == len(cases), 10)


@pytest.mark.parametrize(
    ("make_body", "encoding", "reason"),
    [
        (lambda: gzip.compress(bytes(129 * 2**20), 1), "gzip", "expands to more than 128 MiB"),
        (lambda: gzip.compress(b"[1, 2]")[:-4], "gzip", "cut short"),
        (lambda: b"[1, 2]", "gzip", "not valid gzip"),
        (lambda: b"x", "zstd", "compressed with zstd"),
    ],
)
def test_a_body_that_cannot_be_expanded_is_rejected(make_body, encoding, reason):
    with pytest.raises(Reject, match=reason):
        _ = Message(make_body(), content_type="application/json", content_encoding=encoding).data


@given(st.binary(max_size=30), st.text(max_size=12), st.text(max_size=12))
def test_any_charset_or_encoding_is_decoded_or_rejected(body, charset, encoding):
    labels = {"content_type": f"text/plain; charset={charset}", "content_encoding": encoding}
    with suppress(Reject):
        assert isinstance(Message(body, **labels).data, str)
