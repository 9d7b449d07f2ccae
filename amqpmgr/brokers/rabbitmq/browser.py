"""Looks at, moves and removes the messages of a RabbitMQ queue.

A message is acked only once its copy is confirmed. Whatever is not acked goes back when the
channel closes, so an interruption at any point loses nothing.

A quorum queue counts each look as a delivery, and drops a message at its delivery limit, which a
policy may set as low as 1. So a message that has gone back once is replaced by a copy instead.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from pika import BasicProperties

from amqpmgr.brokers.base import (
    BrowsedMessage,
    Depth,
    Inspector,
    MessageFilter,
    OnJob,
    QueueBrowser,
)
from amqpmgr.brokers.rabbitmq.connection import ACKS_AT_ONCE, Connection
from amqpmgr.brokers.rabbitmq.properties import delivery_count, for_new_trip, for_same_queue
from amqpmgr.brokers.rabbitmq.publisher import Envelope, NotTakenError, Publisher
from amqpmgr.brokers.rabbitmq.queues import Arguments, Queues
from amqpmgr.brokers.rabbitmq.session import PublishSession
from amqpmgr.brokers.rabbitmq.topology import (
    UNLIMITED_QUORUM,
    dead_letter_arguments,
    queue_arguments,
)
from amqpmgr.config import kinds
from amqpmgr.config.destinations import Destinations
from amqpmgr.config.queue import UNDELIVERED, dead_queue
from amqpmgr.message import headers
from amqpmgr.util.digests import digest
from amqpmgr.util.errors import Error, ServerError

_TIMEOUT = 10.0
_MOST_HELD_BYTES = 4 * 1024 * 1024
_MOST_KEPT_IN_ORDER = 1000  # up to this many, all go round when one has to
_OF_A_FAILURE = (
    headers.ATTEMPT,
    headers.CRASHED,
    headers.ERROR,
    headers.TRACEBACK,
    headers.ATTEMPTS,
    headers.FAILED_AT,
    headers.PROCESS,
)


class QueueInspector(Inspector):
    def __init__(self, destinations: Destinations) -> None:
        super().__init__()
        self._destinations = destinations

    def check_name(self, name: str) -> None:
        kinds.checked_queue(name)

    def figures(self, name: str) -> dict[str, int | None]:
        depth, dead = self._queues.depth(name), self._queues.depth(dead_queue(name))
        return (depth.figures if depth else {}) | {"dead": dead.ready if dead else 0}

    def browser(self, name: str, is_dead: bool) -> QueueBrowser:
        if is_dead:
            likely = dead_letter_arguments(self._destinations.definition(name))
        else:
            likely = queue_arguments(self._destinations, name)
        name = dead_queue(name) if is_dead else name
        return RabbitQueueBrowser(self._queues, name, lambda: self._session, likely)

    @cached_property
    def _queues(self) -> Queues:
        return Queues(self.enter_context(Connection(self._destinations.amqp, "amqpmgr admin")))

    @cached_property
    def _session(self) -> PublishSession:
        session = PublishSession(self._destinations.amqp, "amqpmgr admin (publishing)", _TIMEOUT)
        return self.enter_context(closing(session))


class _Got(NamedTuple):
    tag: int
    exchange: str
    routing_key: str
    properties: BasicProperties
    body: bytes
    delivery_count: int

    @property
    def table(self) -> dict[str, Any]:
        return self.properties.headers or {}

    @property
    def id(self) -> str:
        marks = repr((self.properties.message_id, self.table.get(headers.FAILED_AT)))
        return digest(marks.encode() + self.body, 6)

    def copy_for(self, queue: str) -> Envelope:
        properties = for_same_queue(self.properties, self.exchange, self.routing_key)
        return Envelope("", queue, self.body, properties, self)


class RabbitQueueBrowser(QueueBrowser):
    def __init__(
        self,
        queues: Queues,
        name: str,
        session: Callable[[], PublishSession],
        likely_arguments: Arguments,
    ) -> None:
        """Copies go over the `line`, since an alarm would also block the acks on `queues`."""
        self._queues = queues
        self._name = name
        self._session = session
        self._likely_arguments = likely_arguments

    def count(self) -> int | None:
        depth = self._queues.depth(self._name)
        return depth.ready if depth else None

    def look(self, wanted: MessageFilter) -> Iterator[BrowsedMessage]:
        with self._visit() as visit:
            for got in visit.chosen(wanted, self._depth_to_visit(wanted, leaves_some=True)):
                visit.leave(got)
                properties = got.properties
                route = {
                    "message_id": headers.text(properties.message_id),
                    "exchange": str(got.table.get(headers.EXCHANGE, got.exchange)),
                    "routing_key": str(got.table.get(headers.ROUTING_KEY, got.routing_key)),
                }
                content_type = headers.text(properties.content_type)
                encoding = headers.text(properties.content_encoding)
                yield BrowsedMessage(
                    got.id, self._name, got.body, content_type, encoding, got.table, route
                )

    def look_at_head(self) -> None:
        """Only a get or a consumer keeps a quorum queue from expiring, even an empty one."""
        depth = self._queues.depth(self._name) or Depth(0, 0)
        with self._visit() as visit:
            for got in visit.chosen(MessageFilter(None, 1), depth._replace(ready=depth.ready or 1)):
                visit.leave(got)

    def move(self, wanted: MessageFilter, to: str, on_job: OnJob | None = None) -> int:
        """They start afresh there, with all of their attempts."""
        if self._queues.depth(to) is None:
            raise Error(f"there is no queue named {to}")
        if obstacle := self._session().obstacle():
            raise Error(f"cannot move to {to}: {obstacle}; nothing was moved")
        with self._visit() as visit:
            try:
                for got in visit.chosen(wanted, self._depth_to_visit(wanted, leaves_some=False)):
                    visit.move(got, to)
                visit.settle()
            except ServerError as error:
                done = f"{visit.moved} were moved, and the rest are still in {self._name}"
                if isinstance(error, TimeoutError):
                    done += "; some of those may still arrive as well"
                raise Error(f"cannot move to {to}: {error}; {done}") from None
        return visit.moved

    def purge(self, wanted: MessageFilter, on_job: OnJob | None = None) -> int:
        if not self.count():
            return 0
        if wanted.is_everything and not on_job:
            return int(self._queues.request("queue_purge", self._name).message_count)
        with self._visit() as visit:
            taken_before = wanted.taken
            for got in visit.chosen(wanted, self._depth_to_visit(wanted, wanted.is_by_id)):
                if on_job and (job_id := headers.text(got.table.get(headers.JOB))):
                    on_job(job_id)
                visit.remove(got)
        return wanted.taken - taken_before

    def _depth_to_visit(self, wanted: MessageFilter, leaves_some: bool) -> Depth:
        """Raises if a look would count as a delivery, and no copy could make up for that."""
        depth = self._queues.depth(self._name) or Depth(0, 0)
        if leaves_some and depth.ready and not wanted.is_met:
            arguments = self._queues.arguments(self._name, self._likely_arguments) or {}
            if arguments.get("x-queue-type") != "classic" and (
                obstacle := self._session().obstacle()
            ):
                raise Error(
                    f"cannot look at {self._name} now: a quorum queue may drop a message that is "
                    f"looked at, unless a copy replaces it, and {obstacle}"
                )
        return depth

    @contextmanager
    def _visit(self) -> Iterator["_Pass"]:
        # A copy starts its queue's TTL again, so there only those that need one get one.
        keeps_order = "x-message-ttl" not in self._likely_arguments
        visit = _Pass(self._queues, self._name, self._session, keeps_order)
        try:
            yield visit
        except BaseException:
            with suppress(ServerError):  # the first error says how far it got
                visit.close()
            raise
        visit.close()


class _Pass:
    """One pass over a queue, on a channel of its own."""

    def __init__(
        self, queues: Queues, name: str, session: Callable[[], PublishSession], keeps_order: bool
    ) -> None:
        self.moved = 0
        self._name = name
        self._session = session
        self._channel = queues.connection.channel()
        self._publisher: Publisher | None = None
        self._copies: list[Envelope] = []  # not yet sent, each with its original
        self._may_go_round, self._goes_round = keeps_order, False

    def chosen(self, wanted: MessageFilter, depth: Depth) -> Iterator[_Got]:
        """It stops at that depth, or a message that fails again at once would come for ever."""
        self._may_go_round &= depth.ready <= _MOST_KEPT_IN_ORDER and not depth.consumers
        for _ in range(depth.ready):
            if (wanted.is_met and not self._goes_round) or not (got := self._get()):
                return
            if wanted.takes(got.id):
                yield got
            else:
                self.leave(got)

    def leave(self, got: _Got) -> None:
        """If the first one that stays needs a copy, all behind it get one too, for their order."""
        self._goes_round |= self._may_go_round and bool(got.delivery_count)
        self._may_go_round = False
        if got.delivery_count or self._goes_round:
            self._add(got.copy_for(self._name))

    def remove(self, got: _Got) -> None:
        self._ack(got.tag)

    def move(self, got: _Got, to: str) -> None:
        origin = {headers.EXCHANGE: got.exchange, headers.ROUTING_KEY: got.routing_key}
        added = {name: got.table.get(name, value) for name, value in origin.items()}
        properties = for_new_trip(got.properties, added)
        table = (properties.headers or {}).items()
        properties.headers = {name: value for name, value in table if name not in _OF_A_FAILURE}
        self._add(Envelope("", to, got.body, properties, got))

    def settle(self) -> None:
        """Sends the copies, and removes each original whose copy is safe. The others stay."""
        if not self._copies:
            return
        publisher, self._publisher = self._publisher or Publisher(self._session().connection), None
        for envelope in self._copies:
            publisher.publish(envelope)
        self._copies = []  # one whose outcome is unknown must not be sent again
        publisher.flush()
        # A quorum queue that was full refuses the same channel until it is a fifth emptier.
        if not publisher.was_refused:
            self._publisher = publisher
        outcomes, publisher.outcomes = publisher.outcomes, []  # or the bodies wait for gc
        failed = [(envelope, outcome) for envelope, outcome in outcomes if outcome != "confirmed"]
        for envelope, outcome in outcomes:
            if outcome == "confirmed":
                self._ack(envelope.token.tag)
                if envelope.key != self._name:
                    self.moved += 1
        if failed:
            self._copies = [envelope for envelope, _ in failed]
            raise NotTakenError(publisher.explain(*failed[0]))

    def close(self) -> None:
        """Those that were left and not copied go back to the head."""
        if self._channel.raw.is_open:
            with closing(self._channel):
                self._keep_what_is_left()
        if self._publisher:
            self._publisher.channel.close()

    def _keep_what_is_left(self) -> None:
        """A message that has come back before must not go back again, whatever was refused."""
        left = [
            copy.token for copy in self._copies if copy.token.delivery_count or self._goes_round
        ]
        self._copies = [got.copy_for(self._name) for got in left]
        try:
            self.settle()
        except NotTakenError:
            if not (at_risk := [copy.token for copy in self._copies if copy.token.delivery_count]):
                return
            self._session().queues.ensure(UNDELIVERED, UNLIMITED_QUORUM)
            self._copies = [got.copy_for(UNDELIVERED) for got in at_risk]
            self.settle()
            raise Error(
                f"{self._name} is over its length limit and refused to take back {len(at_risk)} "
                f"messages, which are now in {UNDELIVERED}"
            ) from None

    def _add(self, envelope: Envelope) -> None:
        self._copies.append(envelope)
        size = sum(len(copy.body) for copy in self._copies)
        if len(self._copies) >= ACKS_AT_ONCE or size >= _MOST_HELD_BYTES:
            self.settle()

    def _ack(self, tag: int) -> None:
        self._channel.raise_if_closed()
        self._channel.ack([tag], multiple=False)

    def _get(self) -> _Got | None:
        if not (found := self._channel.get(self._name)):
            return None
        method, properties, body = found
        route, count = (method.exchange, method.routing_key), delivery_count(*found[:2])
        return _Got(method.delivery_tag, *route, properties, body, count)
