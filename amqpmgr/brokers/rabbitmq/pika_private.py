"""The only module that uses pika's private names.

Reading the socket's bytes before pika does lets `frames.py` parse the messages. Writing to the
socket directly saves a poll for each acknowledgement, and lets many requests share one write.
If a version of pika lacks one of these names, `Connection` uses its public calls.
"""

from contextlib import suppress
from typing import Any

from pika import exceptions

from amqpmgr.brokers.rabbitmq.frames import FindReceiver, FrameReader

_OF_THE_CONNECTION = (
    "_transport",
    "_output_marshaled_frames",
    "_terminate_stream",
    "_on_data_available",
    "_frame_buffer",
    "bytes_received",
    "callbacks",
)
_OF_THE_TRANSPORT = ("_sock", "_on_socket_writable", "get_write_buffer_size")


def is_supported(connection: Any) -> bool:
    """Returns whether this open connection has every name that this module needs."""
    return all(hasattr(connection, name) for name in _OF_THE_CONNECTION) and all(
        hasattr(connection._transport, name) for name in _OF_THE_TRANSPORT
    )


def read_messages(connection: Any, find_receiver: FindReceiver) -> None:
    """Takes the messages that have a receiver out of the stream. pika gets every other frame."""
    reader = FrameReader(find_receiver, connection._on_data_available)

    def on_data(data: bytes) -> None:
        connection.bytes_received += len(data)  # by this count, pika knows that the broker lives
        reader.feed(data)

    started = bytes(connection._frame_buffer)
    connection._frame_buffer.clear()
    connection._on_data_available = on_data
    reader.feed(started)


class DirectWriter:
    def __init__(self, connection: Any, uses_tls: bool) -> None:
        self._connection = connection
        self._uses_tls = uses_tls

    @property
    def unsent_bytes(self) -> int:
        transport = self._connection._transport
        return int(transport.get_write_buffer_size()) if transport else 0

    def send(self, frames: bytes) -> None:
        """Writes the frames at once if the socket takes them, and otherwise at the next poll."""
        connection = self._connection
        if connection.is_open and not self._uses_tls and not self.unsent_bytes:
            with suppress(OSError):  # pika meets the error again, and deals with it
                frames = frames[connection._transport._sock.send(frames) :]
        if frames:
            connection._output_marshaled_frames([frames])

    def buffer(self, frames: list[bytes]) -> None:
        """Writes the frames at the next poll."""
        self._connection._output_marshaled_frames(frames)

    def flush(self) -> None:
        """Writes as much of pika's buffer as the socket takes."""
        if self.unsent_bytes:
            self._connection._transport._on_socket_writable()

    def abort(self) -> None:
        """Closes the socket without telling the broker."""
        self._connection._terminate_stream(exceptions.ConnectionOpenAborted())
