"""Looks at queues, and declares those that are missing."""

from typing import NamedTuple

from amqpmgr.messaging.connection import Channel, Connection, RefusedError

_NOT_FOUND = 404


class Depth(NamedTuple):
    ready: int
    consumers: int


class Queues:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel: Channel | None = None

    def depth(self, name: str) -> Depth | None:
        """None if there is no such queue."""
        channel = self._open_channel()
        try:
            reply = channel.call(channel.raw.queue_declare, name, passive=True)
        except RefusedError as refusal:
            if refusal.code == _NOT_FOUND:
                return None
            raise
        return Depth(reply.message_count, reply.consumer_count)

    def ensure(self, name: str) -> None:
        # Declaring an existing queue with other arguments than it has is an error.
        if self.depth(name) is None:
            channel = self._open_channel()
            channel.call(channel.raw.queue_declare, name, durable=True)

    def _open_channel(self) -> Channel:
        # Asking about a missing queue closes the channel.
        if not self._channel or not self._channel.raw.is_open:
            self._channel = self._connection.channel()
        return self._channel
