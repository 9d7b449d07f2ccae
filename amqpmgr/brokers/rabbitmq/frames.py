"""Reads and writes the AMQP frames that carry messages, at a fraction of pika's cost.

A frame is a type, a channel, a size, the payload and an end byte. A message is a method frame, a
header frame with its properties, and as many body frames as its body needs. Frames of other
channels, and heartbeats, may come between those.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from struct import Struct
from typing import Any

from pika import exceptions, spec

from amqpmgr.brokers.rabbitmq.tables import read_name

# With a limit below the broker's, one large message would end every connection.
MAX_BODY_SIZE = 512 * 1024 * 1024
DELIVER, GET_OK, RETURN = spec.Basic.Deliver.INDEX, spec.Basic.GetOk.INDEX, spec.Basic.Return.INDEX

_METHOD, _HEADER, _BODY = spec.FRAME_METHOD, spec.FRAME_HEADER, spec.FRAME_BODY
_END = b"\xce"
_OVERHEAD = 8  # the bytes of a frame that are not its payload
_MOST_ROUTES = 1000

_START = Struct(">BHI")
_METHOD_START = Struct(">3xI4xB")  # the size of a deliver frame, and of its consumer tag
_HEADER_START = Struct(">BHIHxxQ")
_BODY_START = Struct(">BBHI")  # it begins at the end byte of the header frame
_TAG = Struct(">Q")
_ACK = Struct(">BHIIQ?c")

# It is given the delivery tag, the redelivered flag, the exchange, the routing key, the encoded
# properties and the body. A returned message has the tag 0.
Receiver = Callable[[int, bool, str, str, bytes, bytes], None]
# It is given the channel, the method and, for a delivery, the consumer tag.
FindReceiver = Callable[[int, int, bytes], Receiver | None]
_Route = tuple[Receiver, int, bool, Any, Any]  # with the channel, flag, exchange and routing key


@dataclass(slots=True)
class _PartialMessage:
    route: _Route
    tag: int
    properties: bytes | None = None
    missing: int = 0  # bytes of the body
    pieces: list[bytes] = field(default_factory=list)


class FrameReader:
    """Gives each message to its receiver, and every other frame to `forward`, all in order."""

    def __init__(self, find_receiver: FindReceiver, forward: Callable[[bytes], None]) -> None:
        self._find_receiver = find_receiver
        self._forward = forward
        self._unread: list[bytes] = []  # the start of a frame
        self._missing = 0  # bytes of that frame
        self._partial: dict[int, _PartialMessage] = {}  # by channel
        # By the bytes of a deliver frame, without its delivery tag.
        self._routes: dict[bytes, _Route] = {}

    def feed(self, data: bytes) -> None:
        """Reads the next bytes of the stream. Raises InvalidFrameError if they are not AMQP."""
        if self._unread:
            self._unread.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data, self._unread = b"".join(self._unread), []
        at, length = 0, len(data)
        while at < length:
            if self._routes and not self._partial:
                at = self._read_deliveries(data, at)
                if at == length:
                    return
            end = at + _OVERHEAD
            if end <= length:
                kind, channel, size = _START.unpack_from(data, at)
                if size > MAX_BODY_SIZE:
                    raise exceptions.InvalidFrameError(f"a frame has {size} bytes")
                end += size
            if end > length:
                self._unread, self._missing = [data[at:]], end - length
                return
            if data[end - 1] != spec.FRAME_END:
                raise exceptions.InvalidFrameError("a frame has no end byte")
            if not self._read_frame(kind, channel, data[at + 7 : end - 1], data[at : at + 7]):
                self._routes.clear()  # the frame may close a channel, whose number is then reused
                self._forward(data[at:end])
            at = end

    def _read_deliveries(self, data: bytes, at: int) -> int:
        """Reads whole deliveries that have a known route and one body frame. Returns their end.

        This is only a shortcut for the usual case. `_read_frame` reads whatever it leaves.
        """
        routes, length = self._routes, len(data)
        while at < length:
            try:
                size, consumer_tag_size = _METHOD_START.unpack_from(data, at)
                tag_at, header_at = at + 12 + consumer_tag_size, at + size + _OVERHEAD
                route = routes.get(data[at:tag_at] + data[tag_at + 8 : header_at])
                if route is None:
                    break
                kind, header_channel, size, _, body_size = _HEADER_START.unpack_from(
                    data, header_at
                )
                header_end = header_at + 7 + size
                body_start = _BODY_START.unpack_from(data, header_end)
            except struct.error:  # the rest has not come yet
                break
            receive, channel, redelivered, exchange, key = route
            end = header_end + _OVERHEAD + body_size
            if (
                kind != _HEADER
                or header_channel != channel
                or body_start != (0xCE, _BODY, channel, body_size)
                or end >= length
                or data[end] != 0xCE
            ):
                break
            (tag,) = _TAG.unpack_from(data, tag_at)
            properties, body = data[header_at + 19 : header_end], data[end - body_size : end]
            receive(tag, redelivered, exchange, key, properties, body)
            at = end + 1
        return at

    def _read_frame(self, kind: int, channel: int, payload: bytes, start: bytes) -> bool:
        """Returns False if the frame is not part of a message that has a receiver."""
        message = self._partial.get(channel)
        if message is None:
            return kind == _METHOD and self._begin_message(channel, payload, start)
        if kind == _HEADER and message.properties is None:
            message.properties, (message.missing,) = payload[12:], _TAG.unpack_from(payload, 4)
            if message.missing > MAX_BODY_SIZE:
                raise exceptions.InvalidFrameError(f"a body has {message.missing} bytes")
        elif kind == _BODY and message.properties is not None and len(payload) <= message.missing:
            message.pieces.append(payload)
            message.missing -= len(payload)
        else:
            # To go on would skip this message, and a later ack with `multiple` would cover it.
            raise exceptions.InvalidFrameError("a frame does not fit the message before it")
        if not message.missing:
            del self._partial[channel]
            receive, _, redelivered, exchange, key = message.route
            body = b"".join(message.pieces)
            message.pieces.clear()
            receive(message.tag, redelivered, exchange, key, message.properties, body)
        return True

    def _begin_message(self, channel: int, payload: bytes, start: bytes) -> bool:
        method = int.from_bytes(payload[:4])
        if method not in (DELIVER, GET_OK, RETURN):
            return False
        tag_at = 5 + payload[4] if method == DELIVER else 4
        receive = self._find_receiver(channel, method, payload[5:tag_at])
        if receive is None:
            return False
        if method == RETURN:  # the code and the text of the reply come first
            tag, redelivered, at = 0, False, 7 + payload[6]
        else:
            (tag,) = _TAG.unpack_from(payload, tag_at)
            redelivered, at = bool(payload[tag_at + 8] & 1), tag_at + 9
        exchange, at = read_name(payload, at)
        route = receive, channel, redelivered, exchange, read_name(payload, at)[0]
        self._partial[channel] = _PartialMessage(route, tag)
        if method == DELIVER:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            self._routes[start + payload[:tag_at] + payload[tag_at + 8 :] + _END] = route
        return True


def ack_frame(channel: int, tag: int, multiple: bool) -> bytes:
    return _ACK.pack(_METHOD, channel, 13, spec.Basic.Ack.INDEX, tag, multiple, _END)


@lru_cache(256)
def publish_frame(channel: int, exchange: str, key: str, mandatory: bool) -> bytes:
    method = spec.Basic.Publish(exchange=exchange, routing_key=key, mandatory=mandatory)
    payload = method.INDEX.to_bytes(4) + b"".join(method.encode())
    return _START.pack(_METHOD, channel, len(payload)) + payload + _END


def content_frames(channel: int, properties: bytes, body: bytes, frame_max: int) -> list[bytes]:
    """Returns the header frame and the body frames of a message, each of them whole."""
    size, room = len(body), frame_max - _OVERHEAD
    header = _HEADER_START.pack(_HEADER, channel, 12 + len(properties), spec.Basic.INDEX, size)
    frames = [header + properties + _END]
    for at in range(0, size, room):
        piece = body[at : at + room]
        frames.append(_START.pack(_BODY, channel, len(piece)) + piece + _END)
    return frames
