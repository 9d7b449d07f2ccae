"""Looks at queues, and sends requests that the broker may refuse."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from pika import frame, spec

from amqpmgr.messaging.connection import Channel, Connection, RefusedError

NOT_FOUND = 404


class Depth(NamedTuple):
    ready: int
    consumers: int

    @property
    def figures(self) -> dict[str, int]:
        return self._asdict()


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


class DepthReader:
    """Asks for many depths at once, at a fraction of the cost of asking one by one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel: Channel | None = None
        self._replies: list[Any] = []

    def read(self, names: Collection[str]) -> list[Depth]:
        """It stops short at a queue that the broker refuses, as that closes the channel."""
        channel = self._channel
        if not channel or not channel.raw.is_open:
            channel = self._channel = self._connection.channel()
            channel.raw.add_callback(self._keep, [spec.Queue.DeclareOk], one_shot=False)
        replies = self._replies = []
        number = channel.raw.channel_number
        self._connection.send_frames(b"".join(_question(number, name) for name in names))
        try:
            while (heard := len(replies)) < len(names):
                channel.wait(lambda: len(replies) > heard)
        except RefusedError:
            pass
        return [Depth(reply.message_count, reply.consumer_count) for reply in replies]

    def _keep(self, reply: Any) -> None:
        self._replies.append(reply.method)


@lru_cache(maxsize=20_000)
def _question(channel: int, name: str) -> bytes:
    return bytes(frame.Method(channel, spec.Queue.Declare(queue=name, passive=True)).marshal())
