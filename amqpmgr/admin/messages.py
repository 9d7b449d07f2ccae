"""The commands on waiting messages and dead letters, for a queue with all of its copies."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import cached_property

from amqpmgr.admin.queue_store import QueueStore
from amqpmgr.admin.stored import Choice, OnJob, QueueBrowser
from amqpmgr.admin.tube_store import BuriedJobs, ReadyJobs
from amqpmgr.brokers.beanstalk.connection import BeanstalkConnection
from amqpmgr.brokers.rabbitmq.connection import Connection
from amqpmgr.brokers.rabbitmq.queues import Queues
from amqpmgr.brokers.rabbitmq.session import PublishSession
from amqpmgr.brokers.rabbitmq.topology import dead_letter_arguments, queue_arguments
from amqpmgr.config import kinds
from amqpmgr.config.destinations import Destinations
from amqpmgr.config.queue import alternate, dead_queue, has_alternate
from amqpmgr.control.protocol import Json
from amqpmgr.util.errors import Error, ServerError, UsageError, suggest

_TIMEOUT = 10.0
_RATES = ("rate_in", "rate_out", "time_to_clear")  # a daemon measures them
_UNKNOWN: Json = dict.fromkeys(("ready", "consumers", "unacked", "dead", *_RATES))


class Messages(ExitStack):
    """It connects to a server when a command needs that one."""

    def __init__(self, destinations: Destinations) -> None:
        super().__init__()
        self._destinations = destinations

    def depths(self) -> Json:
        names = list(self._all_names())
        names += (
            alternate(q.name) for q in self._destinations.defined.values() if has_alternate(q)
        )
        troubles: dict[bool, str] = {}  # of the tubes' server, and of the queues'
        rows = [{"name": name, **_UNKNOWN} for name in names]
        for row in rows:
            if (is_tube := self._destinations.is_tube(row["name"])) not in troubles:
                try:
                    row |= self._figures(row["name"])
                except ServerError as error:
                    troubles[is_tube] = str(error)
        if troubles and troubles.keys() == set(map(self._destinations.is_tube, names)):
            raise ServerError("\n".join(troubles.values()))
        return {"queues": rows, "notes": list(troubles.values())}

    def dead_counts(self) -> Json:
        counts = ((name, self._store(name, True).count()) for name in self._all_names())
        return {"queues": [{"name": name, "dead": count or 0} for name, count in counts]}

    def look(self, queue: str, is_dead: bool, choice: Choice) -> Json:
        stores = self._stores(queue, is_dead).values()
        total = sum(store.count() or 0 for store in stores)
        messages = [message for store in stores for message in store.look(choice)]
        return {"queue": queue, "total": total, "messages": messages, "missing": choice.missing}

    def retry(self, queue: str, choice: Choice) -> Json:
        stores = self._stores(queue, True).items()
        count = sum(store.move(choice, name) for name, store in stores if store.count())
        return _outcome(f"retried {count} of the dead letters of {queue}", count, choice)

    def move(self, queue: str, to: str, choice: Choice, on_job: OnJob | None) -> Json:
        destinations = self._destinations
        self._check_name(to)
        stores, targets = self._stores(queue, False), destinations.copies(to)
        if destinations.is_tube(queue) != destinations.is_tube(to):
            raise UsageError(f"{queue} and {to} must both be queues, or both be tubes")
        if stores.keys() & targets:
            raise UsageError(f"{queue} and {to} are the same queue")
        if len(targets) not in (1, len(stores)):
            raise UsageError(f"{to} has copies; name one of them, such as {targets[0]}")
        pairs = zip(stores.values(), targets * len(stores), strict=False)
        count = sum(store.move(choice, target, on_job) for store, target in pairs)
        return _outcome(f"moved {count} from {queue} to {to}", count, choice)

    def purge(self, queue: str, is_dead: bool, choice: Choice, on_job: OnJob | None) -> Json:
        count = sum(store.purge(choice, on_job) for store in self._stores(queue, is_dead).values())
        where = f"the dead letters of {queue}" if is_dead else queue
        return _outcome(f"deleted {count} from {where}", count, choice)

    @cached_property
    def _queues(self) -> Queues:
        return Queues(self.enter_context(Connection(self._destinations.amqp, "amqpmgr admin")))

    @cached_property
    def _session(self) -> PublishSession:
        session = PublishSession(self._destinations.amqp, "amqpmgr admin (publishing)", _TIMEOUT)
        return self.enter_context(closing(session))

    @cached_property
    def _tubes(self) -> BeanstalkConnection:
        return self.enter_context(BeanstalkConnection(self._destinations.beanstalk, _TIMEOUT))

    def _all_names(self) -> Iterator[str]:
        for name in sorted(self._destinations.known):
            yield from self._destinations.copies(name)

    def _figures(self, name: str) -> Json:
        if self._destinations.is_tube(name):
            tube = self._tubes.depth(name)
            return tube.figures | {"unacked": tube.reserved, "dead": tube.buried}
        depth, dead = self._queues.depth(name), self._queues.depth(dead_queue(name))
        return (depth.figures if depth else {}) | {"dead": dead.ready if dead else 0}

    def _check_name(self, name: str) -> None:
        if not self._destinations.find(name):  # a copy's may be longer than the limit
            (kinds.checked_tube if self._destinations.is_tube(name) else kinds.checked_queue)(name)

    def _stores(self, queue: str, is_dead: bool) -> dict[str, QueueBrowser]:
        destinations = self._destinations
        if is_dead and not destinations.find(queue):
            queue = queue.removesuffix(dead_queue(""))
        self._check_name(queue)
        stores = {name: self._store(name, is_dead) for name in destinations.copies(queue)}
        if all(store.count() is None for store in stores.values()) and not (
            is_dead and any(map(self._queues.depth, stores))
        ):
            hint = suggest(queue, destinations.known.keys() - {queue})
            raise Error(f"there is no queue named {queue}{hint}")
        return stores

    def _store(self, name: str, is_dead: bool) -> QueueBrowser:
        if self._destinations.is_tube(name):
            return (BuriedJobs if is_dead else ReadyJobs)(self._tubes, name)
        if is_dead:
            likely = dead_letter_arguments(self._destinations.definition(name))
        else:
            likely = queue_arguments(self._destinations, name)
        name = dead_queue(name) if is_dead else name
        return QueueStore(self._queues, name, lambda: self._session, likely)


def _outcome(done: str, count: int, choice: Choice) -> Json:
    if choice.missing and not count:
        raise Error(f"no message has the id {', '.join(choice.missing)[:200]}; list them again")
    return {"count": count, "missing": choice.missing, "done": done}
