"""Asks a server how deep queues are, in a thread, so that no server can hold up the dispatcher."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from amqpmgr.config.destinations import Destinations
from amqpmgr.config.queue import Queue
from amqpmgr.config.servers import Beanstalk
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.util.connection_thread import ConnectionThread, DroppingQueue

if TYPE_CHECKING:
    from amqpmgr.brokers.base import Depth
    from amqpmgr.brokers.beanstalk.connection import BeanstalkConnection
    from amqpmgr.brokers.rabbitmq.queues import Queues

T = TypeVar("T")

_TIMEOUT = 2.0
_HEARTBEAT = 10
_REDECLARE_AFTER = 10.0
_WORKERS_DECLARE_WITHIN = 30.0
_PATIENCE = 3.0  # supervision must not depend on the broker


class _Absence(NamedTuple):
    hint: object
    since: float
    polled: float


class Watcher(ABC, Generic[T]):
    """Connects on the first request, so a config that needs no server never contacts one."""

    broker: str

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._requests: DroppingQueue[tuple[set[str], asyncio.Event]] = DroppingQueue()
        self._in_hand: list[tuple[set[str], asyncio.Event]] = []
        self._thread: ConnectionThread[T] | None = None
        self._depths: dict[str, Depth | None] = {}
        self._absences: dict[str, _Absence] = {}

    @property
    def error(self) -> str | None:
        return self._thread.error if self._thread else None

    @property
    def failing_since(self) -> float | None:
        return self._thread.failing_since if self._thread else None

    def start(self) -> None:
        if not self._thread:
            self._thread = ConnectionThread(
                "queue figures", self._connect, self._answer, on_failure=self._give_up
            )
            self._thread.start()

    def stop(self) -> None:
        if self._thread:
            self._thread.stop()

    async def refresh(self, names: Iterable[str], timeout: float = _TIMEOUT) -> bool:
        """Whether fresh figures came in time."""
        self.start()
        answered = asyncio.Event()
        self._requests.put((set(names), answered))
        if not self.error:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await answered.wait()
        return answered.is_set() and not self.error

    def due_for_lookup(self, hints: Mapping[str, object], longest_pause: float) -> Iterator[str]:
        """Of queues that need not exist. RabbitMQ logs an error for each look at a missing one.

        So the looks grow rarer, until the queue's hint changes.
        """
        now = time.monotonic()
        for name, hint in hints.items():
            last = self._absences.get(name)
            if not last or last.hint != hint or not self.is_missing(name):
                self._absences[name] = _Absence(hint, now, now)
                yield name
            elif now - last.polled > min(last.polled - last.since + 0.2, longest_pause):
                self._absences[name] = last._replace(polled=now)
                yield name

    def is_missing(self, name: str) -> bool:
        return not self.error and name in self._depths and not self._depths[name]

    def depth(self, name: str) -> "Depth | None":
        return None if self.error else self._depths.get(name)

    @abstractmethod
    def _connect(self) -> AbstractContextManager[T]: ...

    @abstractmethod
    def _look(self, connection: T, names: set[str]) -> None: ...

    def _answer(self, connection: T) -> None:
        self._in_hand = self._requests.take(timeout=0 if self.error else 1)
        self._look(connection, set().union(*(names for names, _ in self._in_hand)))
        self._release()

    def _give_up(self) -> None:
        self._in_hand += self._requests.take(timeout=0)
        self._release()

    def _release(self) -> None:
        while self._in_hand:
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._in_hand.pop()[1].set)


class QueueWatcher(Watcher["Queues"]):
    """It never publishes: in a memory alarm, a connection that has would hang on every request.

    It also declares the defined queues: whenever it connects or is given them anew, and again
    when one of them has gone or was refused.
    """

    broker = "amqp"

    def __init__(self, destinations: Destinations) -> None:
        super().__init__()
        self._broker = replace(destinations.amqp, heartbeat=_HEARTBEAT)
        self._wanted = [destinations]  # a new list is a new request
        self._declared: object = None
        self._declared_at = self._workers_have_until = 0.0
        self.mismatches: list[str] = []
        self.failures: list[str] = []

    async def declare(self, destinations: Destinations, timeout: float) -> None:
        """Waits that long at most; the work goes on, or is done when the broker is back."""
        self._wanted = [destinations]
        await self.refresh((), timeout)

    @contextmanager
    def _connect(self) -> Iterator["Queues"]:
        from amqpmgr.brokers.rabbitmq.connection import Connection
        from amqpmgr.brokers.rabbitmq.queues import QueueDepthReader, Queues

        self._depths, self._declared = {}, None
        with Connection(self._broker, "amqpmgr queue figures", _TIMEOUT) as connection:
            queues = Queues(connection)
            self._reader = QueueDepthReader(queues)
            yield queues

    def _look(self, connection: "Queues", names: set[str]) -> None:

        connection.connection.poll(0)
        now = time.monotonic()
        if (wanted := self._wanted) is not self._declared:
            self._workers_have_until = now + _WORKERS_DECLARE_WITHIN
            self._declare(connection, wanted[0])
            self._declared = wanted
        elif now - self._declared_at > _REDECLARE_AFTER and self._lacks_any(wanted[0]):
            self._declare(connection, wanted[0])
        found = self._reader.read(names)
        self._depths.update(found)
        for name in names - found.keys():
            self._depths.pop(name, None)

    def _declare(self, queues: "Queues", destinations: Destinations) -> None:
        from amqpmgr.brokers.rabbitmq.connection import RefusedError
        from amqpmgr.brokers.rabbitmq.topology import Topology

        def is_left_to_worker(queue: Queue) -> bool:
            is_early = time.monotonic() < self._workers_have_until
            if not is_early or queue.name not in destinations.left_to_workers:
                return False
            with suppress(RefusedError):
                return not all(map(queues.depth, destinations.copies(queue.name)))
            return False

        ours = [queue for queue in destinations.defined.values() if not is_left_to_worker(queue)]
        self.mismatches, self.failures = Topology(queues, destinations).declare(ours)
        self._declared_at, self._absences = time.monotonic(), {}

    def _lacks_any(self, destinations: Destinations) -> bool:
        names = (name for queue in destinations.defined for name in destinations.copies(queue))
        return bool(self.failures) or any(map(self.is_missing, names))


class TubeWatcher(Watcher["BeanstalkConnection"]):
    broker = "beanstalk"

    def __init__(self, server: Beanstalk) -> None:
        super().__init__()
        self._server = server

    def _connect(self) -> "BeanstalkConnection":
        from amqpmgr.brokers.beanstalk.connection import BeanstalkConnection

        self._depths = {}
        return BeanstalkConnection(self._server, _TIMEOUT)

    def _look(self, connection: "BeanstalkConnection", names: set[str]) -> None:
        connection.check(0)
        self._depths.update(connection.read(names))


class Watchers(NamedTuple):
    amqp: QueueWatcher
    beanstalk: TubeWatcher

    def of(self, broker: str) -> Watcher[Any]:
        return self.amqp if broker == "amqp" else self.beanstalk


class QueueDeclarer:
    def __init__(self, watcher: QueueWatcher) -> None:
        self._watcher = watcher
        self._under_way: asyncio.Task[None] | None = None

    def begin(self, destinations: Destinations) -> None:
        """It takes back the last request, even if there is nothing to declare now."""
        if self._under_way or any(q.broker == "amqp" for q in destinations.defined.values()):
            self._under_way = asyncio.create_task(self._watcher.declare(destinations, _PATIENCE))

    def gate(self, process: Process) -> "asyncio.Future[None] | None":
        is_pending = self._under_way and not self._under_way.done()
        return self._under_way if is_pending and not process.exit_info else None

    async def mismatches(self) -> list[str]:
        if self._under_way:
            await asyncio.shield(self._under_way)
        return [*self._watcher.failures, *self._watcher.mismatches]
