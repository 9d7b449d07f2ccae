"""Consumes a worker's tubes. A job is reserved only when a thread is free to run it."""

import json
import queue
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import greenstalk

from amqpmgr.brokers.base import Consumer, ConsumerSpec, Delivery
from amqpmgr.brokers.beanstalk.connection import (
    BeanstalkConnection,
    message_priority,
    whole_seconds,
)
from amqpmgr.config.queue import dead_queue
from amqpmgr.config.servers import Beanstalk
from amqpmgr.message.failure import Failure
from amqpmgr.message.message import Message
from amqpmgr.message.serializers import content_type_of_text
from amqpmgr.util.errors import ServerError

_TIMEOUT = 10.0
_IDLE_WAIT = 5
_BUSY_WAIT = 0.05

_Command = Callable[["greenstalk.Client[bytes]"], object]


@dataclass(eq=False)
class Reserved:
    job: "greenstalk.Job[bytes]"
    tube: str
    priority: int
    ttr: int
    burials: int
    touched: float
    ack_command: _Command | None = None  # a release or a bury, in place of the delete


def connector(server: Beanstalk, spec: ConsumerSpec) -> Callable[[], "TubeConsumer"]:
    return lambda: TubeConsumer(server, spec)


class TubeConsumer(Consumer[Reserved]):
    def __init__(self, server: Beanstalk, spec: ConsumerSpec) -> None:
        super().__init__()
        self._retries = spec.program.retries
        self._guess_types = not spec.program.serializer
        self._held: set[Reserved] = set()
        self._pending_acks: deque[_Command] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler
        self._failure: str | None = None
        self._is_in_long_wait = self._is_stopping = False
        self._tubes = BeanstalkConnection(server, _TIMEOUT)
        try:
            self._tubes.watch(spec.queues)
        except ServerError:
            self._tubes.close()
            raise

    def fetch(self, timeout: float | None = None) -> None:
        self.keep_alive()
        if not self._wakeups.empty():
            self._wakeups.get()
            return
        if not self.waiting:
            self._send(partial(self._reserve, may_wait=timeout is None))
            if self.waiting:
                return
        if self._held:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=_BUSY_WAIT if timeout is None else timeout)

    def keep_alive(self) -> None:
        while self._pending_acks:
            self._send(self._pending_acks.popleft())
        now = time.monotonic()
        for reserved in self._held:
            if now - reserved.touched > reserved.ttr / 3:
                reserved.touched = now
                self._send(lambda client: client.touch(reserved.job))  # noqa: B023

    flush = keep_alive

    def pause(self) -> None:
        """Does nothing, since no job is prefetched."""

    resume = pause

    def take(self) -> Delivery[Reserved]:
        return self.waiting.popleft()

    def close(self) -> None:
        with suppress(ServerError):
            self.keep_alive()
        self._tubes.close()

    def raise_if_ended(self) -> None:
        if self._failure:
            raise ServerError(self._failure)

    def wake(self, is_stopping: bool = False) -> None:
        if self._wakeups.empty():  # thousands of handlers may finish during one wait
            self._wakeups.put(None)
        self._is_stopping |= is_stopping
        if is_stopping and self._is_in_long_wait:
            self._tubes.break_off()

    def ack(self, delivery: Delivery[Reserved]) -> None:
        reserved = delivery.receipt

        def acknowledge(client: "greenstalk.Client[bytes]") -> None:
            self._held.discard(reserved)
            (reserved.ack_command or (lambda client: client.delete(reserved.job)))(client)

        self._pending_acks.append(acknowledge)

    def reply(self, delivery: Delivery[Reserved], body: bytes, content_type: str | None) -> None:
        """Does nothing, since a job cannot ask for a reply."""

    def retry(self, delivery: Delivery[Reserved], failure: Failure, delay: float) -> None:
        self.postpone(delivery, delay)

    def set_job_id(self, delivery: Delivery[Reserved], job_id: str) -> None:
        """Does nothing, since a job has no headers."""

    def postpone(self, delivery: Delivery[Reserved], delay: float) -> None:
        reserved = delivery.receipt
        # Without the priority, a release would reset it.
        reserved.ack_command = lambda client: client.release(
            reserved.job, reserved.priority, whole_seconds(delay)
        )

    def dead_letter(self, delivery: Delivery[Reserved], failure: Failure) -> str:
        reserved = delivery.receipt
        note = {"job": reserved.job.id, "burial": reserved.burials + 1, **failure.as_headers()}

        def bury(client: "greenstalk.Client[bytes]") -> None:
            client.bury(reserved.job, reserved.priority)
            # A job has no headers, so its error goes into a tube beside it.
            with suppress(greenstalk.BeanstalkdError):
                client.use(dead_queue(reserved.tube))
                client.put(json.dumps(note).encode())

        reserved.ack_command = bury
        return f"{reserved.tube}, buried"

    def _send(self, command: _Command) -> None:
        self.raise_if_ended()
        try:
            # A job is not found if its ttr ran out while this process was frozen.
            with self._tubes.client() as client, suppress(greenstalk.NotFoundError):
                command(client)
        except ServerError as error:
            self._failure = str(error)
            raise

    def _reserve(self, client: "greenstalk.Client[bytes]", may_wait: bool) -> None:
        # A wait in the server cannot be woken, and would hold up the jobs that are running.
        self._is_in_long_wait = may_wait and not self._held
        may_wait = self._is_in_long_wait and not self._is_stopping
        try:
            job = client.reserve(_IDLE_WAIT if may_wait else 0)
        except (greenstalk.TimedOutError, greenstalk.DeadlineSoonError):
            return
        finally:
            self._is_in_long_wait = False
        stats = client.stats_job(job)
        tube = str(stats["tube"])
        reserved = Reserved(
            job, tube, stats["pri"], stats["ttr"], stats["buries"], time.monotonic()
        )
        self._held.add(reserved)
        message = Message(
            job.body,
            content_type=content_type_of_text(job.body) if self._guess_types else None,
            queue=tube,
            redelivered=stats["reserves"] > stats["releases"] + stats["buries"] + 1,
            # A kick does not reset the server's counts, so subtract the retries before each burial.
            attempt=max(stats["releases"] - stats["buries"] * self._retries, 0) + 1,
            message_id=str(job.id),
            priority=message_priority(stats["pri"]),
            routing_key=tube,
        )
        delivery = Delivery(message, reserved, message.redelivered, message.redelivered)
        delivery.put_at = time.time() - stats["age"] - 1
        self.waiting.append(delivery)
