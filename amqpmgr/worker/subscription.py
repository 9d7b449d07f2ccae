"""The worker's consumers on one connection: what they have received, and what is owed for it."""

import time
from collections import deque
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from pika import BasicProperties

from amqpmgr.errors import ServerError
from amqpmgr.messaging.connection import Connection
from amqpmgr.messaging.queues import Queues
from amqpmgr.worker.dead_letters import DeadLetters


class Delivery(NamedTuple):
    queue: str
    tag: int
    redelivered: bool
    properties: BasicProperties
    body: bytes


class Subscription:
    """Deliveries are settled in order, so one ack covers all that came before it."""

    def __init__(self, connection: Connection, queues: Sequence[str], prefetch: int) -> None:
        self.connection = connection
        self.waiting: deque[Delivery] = deque()
        self._acks_at_once = max(prefetch // 2, 1)  # the broker refills while the rest runs
        self._acked = self._settled = 0
        self._last_ack_time = float("-inf")
        self._is_cancelled = False
        declarer = Queues(connection)
        for queue in queues:
            declarer.ensure(queue)
        self._channel = channel = connection.channel()
        # Without this, a worker whose queue was deleted would live on and consume nothing.
        channel.raw.add_on_cancel_callback(self._note_cancel)
        channel.call(channel.raw.basic_qos, prefetch_count=prefetch)
        for queue in queues:
            channel.call(channel.raw.basic_consume, queue, partial(self._keep, queue))

    @cached_property
    def dead_letters(self) -> DeadLetters:
        return DeadLetters(self.connection)

    def settle(self, delivery: Delivery) -> None:
        """Call it only once the outcome is safe: the message is handled, or is a dead letter."""
        self._settled = delivery.tag
        if self.waiting and self._settled - self._acked >= self._acks_at_once:
            self.exchange(0)

    def exchange(self, timeout: float | None = None) -> None:
        """Sends the acks that are owed, and heartbeats, and receives what has come."""
        self._ack()
        self.connection.poll(timeout)

    def raise_if_ended(self) -> None:
        """What is still waiting then must not run: the broker has given it to others."""
        self._channel.raise_if_closed()
        if self._is_cancelled:
            raise ServerError(f"{self.connection} ended the subscription; was the queue deleted?")

    @property
    def trouble(self) -> str | None:
        try:
            self.raise_if_ended()
        except ServerError as error:
            return str(error)
        return None

    def close(self) -> None:
        """Sends the last acks. The broker puts back what is still waiting."""
        self._ack()
        if time.monotonic() - self._last_ack_time < 5:
            self.connection.close(timeout=10)  # leaving early could repeat those messages
        else:
            self.connection.close()

    def _ack(self) -> None:
        if self._settled > self._acked and self._channel.raw.is_open:
            self._channel.raw.basic_ack(self._settled, multiple=True)
            self._acked = self._settled
            self._last_ack_time = time.monotonic()

    def _keep(
        self, queue: str, _channel: object, method: Any, properties: Any, body: bytes
    ) -> None:
        self.waiting.append(
            Delivery(queue, method.delivery_tag, method.redelivered, properties, body)
        )

    def _note_cancel(self, _frame: object) -> None:
        self._is_cancelled = True
