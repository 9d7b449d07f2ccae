"""The only module that uses pika's private names.

Writing to the socket directly saves a poll for each acknowledgement, and lets many requests share
one write. If a version of pika lacks one of these names, `Connection` uses its public calls.
"""

from contextlib import suppress
from typing import Any

from pika import exceptions

_OF_THE_CONNECTION = ("_transport", "_output_marshaled_frames", "_terminate_stream", "callbacks")
_OF_THE_TRANSPORT = ("_sock", "_on_socket_writable", "get_write_buffer_size")


def is_supported(connection: Any) -> bool:
    """Returns whether this open connection has every name that `DirectWriter` needs."""
    return all(hasattr(connection, name) for name in _OF_THE_CONNECTION) and all(
        hasattr(connection._transport, name) for name in _OF_THE_TRANSPORT
    )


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

    def flush(self) -> None:
        """Writes as much of pika's buffer as the socket takes."""
        if self.unsent_bytes:
            self._connection._transport._on_socket_writable()

    def abort(self) -> None:
        """Closes the socket without telling the broker."""
        self._connection._terminate_stream(exceptions.ConnectionOpenAborted())
