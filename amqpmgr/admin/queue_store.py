"""Looks at, moves and removes the messages of a RabbitMQ queue.

A message is acked only once its copy is confirmed. Whatever is not acked goes back when the
channel closes, so an interruption at any point loses nothing.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from pika import BasicProperties, spec

from amqpmgr.admin.stored import Choice, OnJob, shown
from amqpmgr.control.protocol import Json
from amqpmgr.digests import digest
from amqpmgr.errors import Error, ServerError
from amqpmgr.messaging import headers
from amqpmgr.messaging.connection import Channel, Connection
from amqpmgr.messaging.publisher import Envelope, Publisher
from amqpmgr.messaging.queues import Queues

_MOST_UNACKED_COPIES = 100  # an interruption repeats no more than this
# A quorum queue counts each look as a delivery, and drops a message at its delivery limit.
_MOST_DELIVERIES = 2
_OF_A_FAILURE = (
    headers.ATTEMPT,
    headers.CRASHED,
    headers.ERROR,
    headers.TRACEBACK,
    headers.ATTEMPTS,
    headers.FAILED_AT,
    headers.PROCESS,
)


class _Got(NamedTuple):
    tag: int
    exchange: str
    routing_key: str
    properties: BasicProperties
    body: bytes

    @property
    def table(self) -> dict[str, Any]:
        return self.properties.headers or {}

    @property
    def id(self) -> str:
        marks = repr((self.properties.message_id, self.table.get(headers.FAILED_AT)))
        return digest(marks.encode() + self.body, 6)


class QueueStore:
    def __init__(self, queues: Queues, name: str, has_no_limit: bool) -> None:
        """`has_no_limit`: it is known never to drop a message for its deliveries."""
        self._queues = queues
        self._name = name
        self._has_no_limit = has_no_limit

    def count(self) -> int | None:
        depth = self._queues.depth(self._name)
        return depth.ready if depth else None

    def look(self, choice: Choice) -> list[Json]:
        found = []
        with self._visit() as visit:
            for got in visit.chosen(choice, self.count() or 0):
                content_type = headers.text(got.properties.content_type)
                found.append(
                    shown(got.id, self._name, got.body, content_type, got.table, choice.is_by_id)
                    | {
                        "message_id": headers.text(got.properties.message_id),
                        "exchange": str(got.table.get(headers.EXCHANGE, got.exchange)),
                        "routing_key": str(got.table.get(headers.ROUTING_KEY, got.routing_key)),
                    }
                )
                visit.leave(got)
        return found

    def move(self, choice: Choice, to: str) -> int:
        """They start afresh there, with all of their attempts."""
        if self._queues.depth(to) is None:
            raise Error(f"there is no queue named {to}")
        with self._visit() as visit:
            try:
                for got in visit.chosen(choice, self.count() or 0):
                    visit.copy(got, to, without=_OF_A_FAILURE)
                visit.settle()
            except ServerError as error:
                done = f"{visit.moved} were moved, and the rest are still in {self._name}"
                if isinstance(error, TimeoutError):
                    done += "; some of those may still arrive as well"
                raise Error(f"cannot move to {to}: {error}; {done}") from None
        return visit.moved

    def purge(self, choice: Choice, on_job: OnJob | None = None) -> int:
        if not (count := self.count()):
            return 0
        if choice.is_everything and not on_job:
            return int(self._queues.request("queue_purge", self._name).message_count)
        with self._visit() as visit:
            taken_before = choice.taken
            for got in visit.chosen(choice, count):
                if on_job and (job_id := headers.text(got.table.get(headers.JOB))):
                    on_job(job_id)
                visit.remove(got)
        return choice.taken - taken_before

    def _visit(self) -> "closing[_Pass]":
        return closing(_Pass(self._queues.connection, self._name, self._has_no_limit))


class _Pass:
    """One pass over a queue, on a channel of its own."""

    def __init__(self, connection: Connection, name: str, has_no_limit: bool) -> None:
        self.moved = 0
        self._name = name
        self._has_no_limit = has_no_limit
        self._publisher = Publisher(connection)
        self._channel: Channel = self._publisher.channel
        self._answers: list[_Got | None] = []
        self._worn: list[_Got] = []
        self._channel.raw.add_callback(
            lambda _: self._answers.append(None), [spec.Basic.GetEmpty], one_shot=False
        )

    def chosen(self, choice: Choice, count: int) -> Iterator[_Got]:
        """It stops at `count`, or a message that fails again at once would come round for ever."""
        for _ in range(count):
            if choice.is_met or not (got := self._get()):
                return
            if choice.takes(got.id):
                yield got
            else:
                self.leave(got)

    def leave(self, got: _Got) -> None:
        deliveries = got.table.get(headers.DELIVERY_COUNT)
        if not self._has_no_limit and isinstance(deliveries, int):
            self._worn += [got] * (deliveries >= _MOST_DELIVERIES)

    def remove(self, got: _Got) -> None:
        self._channel.raise_if_closed()
        self._channel.raw.basic_ack(got.tag)

    def copy(self, got: _Got, to: str, without: tuple[str, ...] = ()) -> None:
        origin = {headers.EXCHANGE: got.exchange, headers.ROUTING_KEY: got.routing_key}
        added = {name: got.table.get(name, value) for name, value in origin.items()}
        properties = headers.for_new_trip(got.properties, added)
        properties.headers = {
            k: v for k, v in (properties.headers or {}).items() if k not in without
        }
        if to == self._name:
            properties.expiration = got.properties.expiration
        self._publisher.publish(Envelope("", to, got.body, properties, got))
        if len(self._publisher.unconfirmed) + len(self._publisher.outcomes) >= _MOST_UNACKED_COPIES:
            self.settle()

    def settle(self) -> None:
        publisher = self._publisher
        publisher.flush()
        for envelope, outcome in publisher.outcomes:
            if outcome == "confirmed":
                self.remove(envelope.token)
                self.moved += envelope.key != self._name
        publisher.confirm_all()

    def close(self) -> None:
        """A worn message goes to the end as a fresh copy. The rest keep their place."""
        raw = self._channel.raw
        if raw.is_open:
            for got in self._worn:
                self.copy(got, self._name)
            self.settle()
            raw.close()
            self._channel.connection.wait(lambda: raw.is_closed)

    def _get(self) -> _Got | None:
        def keep(_channel: object, method: Any, properties: BasicProperties, body: bytes) -> None:
            got = _Got(method.delivery_tag, method.exchange, method.routing_key, properties, body)
            self._answers.append(got)

        self._channel.raise_if_closed()
        self._channel.raw.basic_get(self._name, keep)
        self._channel.wait(lambda: self._answers)
        return self._answers.pop()
