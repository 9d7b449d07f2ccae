"""Publishes with confirms, many in flight."""

from typing import Any

from pika import BasicProperties, spec

from amqpmgr.errors import ServerError
from amqpmgr.messaging.connection import Connection

_MOST_IN_FLIGHT = 500
_CONFIRM_TIMEOUT = 10.0


class Publisher:
    """A message is safe only once `flush` has returned after its `publish`."""

    def __init__(self, connection: Connection, timeout: float = _CONFIRM_TIMEOUT) -> None:
        self._timeout = timeout
        self._channel = channel = connection.channel()
        channel.raw.add_on_return_callback(self._note_return)
        channel.call(channel.raw.confirm_delivery, self._note_confirm)
        # Tags count from the one confirm.select, so they run on across batches.
        self._last_tag = 0
        self._unconfirmed: set[int] = set()
        self._failure: str | None = None
        self.queued = 0

    @property
    def unconfirmed(self) -> int:
        return len(self._unconfirmed)

    def publish(self, exchange: str, key: str, body: bytes, properties: BasicProperties) -> None:
        self._channel.wait(lambda: len(self._unconfirmed) < _MOST_IN_FLIGHT, self._timeout)
        self._channel.raise_if_closed()
        self._channel.raw.basic_publish(exchange, key, body, properties, mandatory=True)
        self._last_tag += 1
        self._unconfirmed.add(self._last_tag)

    def flush(self) -> None:
        """Waits for every confirm. Raises if a message was refused or reached no queue."""
        self._channel.wait(lambda: not self._unconfirmed, self._timeout)
        failure, self._failure = self._failure, None
        if failure:
            raise ServerError(failure)

    def _note_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        tags = (
            {tag for tag in self._unconfirmed if tag <= last} if frame.method.multiple else {last}
        )
        self._unconfirmed -= tags
        if isinstance(frame.method, spec.Basic.Ack):
            self.queued += len(tags)
        else:
            self._failure = f"{self._channel.connection} refused a message; is the queue full?"

    def _note_return(self, _channel: object, method: Any, *_: object) -> None:
        self.queued -= 1  # a returned message is confirmed too
        self._failure = (
            f"exchange {method.exchange} routes {method.routing_key} to no queue"
            if method.exchange
            else f"there is no queue named {method.routing_key}"
        )
