"""Looks at queues, and sends requests that the broker may refuse."""

from typing import Any, NamedTuple

from amqpmgr.messaging.connection import Channel, Connection, RefusedError

NOT_FOUND = 404


class Depth(NamedTuple):
    ready: int
    consumers: int


class Queues:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._channel: Channel | None = None

    def request(self, method: str, *args: Any, **options: Any) -> Any:
        """Calls that method of a pika channel, and returns the broker's reply."""
        if not self._channel or not self._channel.raw.is_open:  # each refusal closes it
            self._channel = self.connection.channel()
        return self._channel.call(getattr(self._channel.raw, method), *args, **options)

    def if_found(self, method: str, *args: Any, **options: Any) -> Any:
        """None if what the request names does not exist."""
        try:
            return self.request(method, *args, **options)
        except RefusedError as refusal:
            if refusal.code == NOT_FOUND:
                return None
            raise

    def depth(self, name: str) -> Depth | None:
        """None if there is no such queue."""
        reply = self.if_found("queue_declare", name, passive=True)
        return Depth(reply.message_count, reply.consumer_count) if reply else None

    def ensure(self, name: str, arguments: dict[str, Any] | None = None) -> None:
        # Declaring an existing queue with other arguments than it has is an error.
        if self.depth(name) is None:
            self.request("queue_declare", name, durable=True, arguments=arguments)
