"""A worker's consumers on one connection to RabbitMQ."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from amqpmgr.config.destinations import Destinations
from amqpmgr.errors import ServerError
from amqpmgr.messaging import headers
from amqpmgr.messaging.connection import Connection
from amqpmgr.messaging.headers import text
from amqpmgr.messaging.message import Message
from amqpmgr.messaging.queues import Queues
from amqpmgr.messaging.topology import Topology
from amqpmgr.worker.failure import Failure
from amqpmgr.worker.outlet import Outlet, Received
from amqpmgr.worker.source import Delivery, Source


class QueueSource(Source[Received]):
    def __init__(
        self,
        connection: Connection,
        outlet: Outlet,
        queues: Sequence[str],
        destinations: Destinations,
        prefetch: int,
        is_in_order: bool,
    ) -> None:
        """If deliveries are settled in order, one ack covers all that came before it."""
        super().__init__()
        self._connection = connection
        self._outlet = outlet
        self._is_in_order = is_in_order
        self._acks_at_once = max(prefetch // 2, 1)  # the broker refills while the rest runs
        self._owed: deque[int] = deque()
        self._last_ack_time = float("-inf")
        self._is_cancelled = False
        declarer = Queues(connection)
        missing = [queue for queue in queues if declarer.depth(queue) is None]
        Topology(declarer, destinations).declare(map(destinations.definition, missing))
        for queue in missing:
            declarer.ensure(queue)
        self._channel = channel = connection.channel()
        # Without this, a worker whose queue was deleted would live on and consume nothing.
        channel.raw.add_on_cancel_callback(self._note_cancel)
        channel.call(channel.raw.basic_qos, prefetch_count=prefetch)
        self._queues = queues
        self._tags: list[str] = []

    def resume(self) -> None:
        channel = self._channel
        for queue in self._queues[len(self._tags) :]:
            reply = channel.call(channel.raw.basic_consume, queue, partial(self._keep, queue))
            self._tags.append(reply.consumer_tag)

    def pause(self) -> None:
        self._channel.raise_if_closed()
        while self._tags:  # pika rejects what is still on its way to a cancelled consumer
            self._channel.raw.basic_cancel(self._tags.pop())
        while self.waiting:
            self._channel.raw.basic_reject(self.waiting.popleft().receipt.tag)

    def fetch(self) -> None:
        self._ack()
        self._connection.poll()

    def tend(self) -> None:
        self._ack()
        self._connection.poll(0)

    def take(self) -> Delivery[Received]:
        if len(self._owed) >= self._acks_at_once:
            self.tend()
        return self.waiting.popleft()

    def flush(self) -> None:
        self._ack()
        self._channel.round_trip()

    def close(self) -> None:
        self._ack()
        if time.monotonic() - self._last_ack_time < 5:
            self._connection.close(timeout=10)  # leaving early could repeat those messages
        else:
            self._connection.close()

    def raise_if_ended(self) -> None:
        self._channel.raise_if_closed()
        if self._is_cancelled:
            raise ServerError(f"{self._connection} ended the subscription; was the queue deleted?")

    def wake(self, for_good: bool = False) -> None:
        self._connection.wake()

    def settle(self, delivery: Delivery[Received]) -> None:
        self._owed.append(delivery.receipt.tag)

    def reply(self, delivery: Delivery[Received], body: bytes, content_type: str | None) -> None:
        self._outlet.reply(delivery.receipt, body, content_type)

    def retry(self, delivery: Delivery[Received], failure: Failure, delay: float) -> None:
        self._outlet.retry(delivery.receipt, failure, delay)

    def postpone(self, delivery: Delivery[Received], delay: float) -> None:
        self._outlet.postpone(delivery.receipt, delay)

    def label(self, delivery: Delivery[Received], job_id: str) -> None:
        properties = delivery.receipt.properties
        properties.headers = {**(properties.headers or {}), headers.JOB: job_id}

    def bury(self, delivery: Delivery[Received], failure: Failure) -> str:
        return self._outlet.bury(delivery.receipt, failure)

    def _ack(self) -> None:
        if not self._owed or not self._channel.raw.is_open:
            return
        tags = [self._owed.popleft() for _ in range(len(self._owed))]
        self._channel.ack(tags[-1:] if self._is_in_order else tags, multiple=self._is_in_order)
        self._last_ack_time = time.monotonic()

    def _keep(
        self, queue: str, _channel: object, method: Any, properties: Any, body: bytes
    ) -> None:
        message = Message(
            body,
            content_type=text(properties.content_type),
            queue=queue,
            redelivered=method.redelivered,
            message_id=text(properties.message_id),
            correlation_id=text(properties.correlation_id),
            reply_to=text(properties.reply_to),
            priority=properties.priority,
            exchange=method.exchange,
            routing_key=method.routing_key,
        )
        table = properties.headers
        if table:
            message.headers = headers.users_headers(table)
            message.exchange = table.get(headers.EXCHANGE, message.exchange)
            message.routing_key = table.get(headers.ROUTING_KEY, message.routing_key)
            message.attempt = headers.count(table.get(headers.ATTEMPT)) or 1
        received = Received(
            queue, method.delivery_tag, message.exchange, message.routing_key, properties, body
        )
        self.waiting.append(delivery := Delivery(message, received, method.redelivered))
        if table:
            delivery.has_crashed = headers.CRASHED in table
            delivery.is_suspect |= delivery.has_crashed
            delivery.job_id = text(table.get(headers.JOB))
            delivery.job_copy = text(table.get(headers.JOB_COPY))

    def _note_cancel(self, _frame: object) -> None:
        self._is_cancelled = True
