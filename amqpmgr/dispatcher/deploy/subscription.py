"""Tells from a queue's consumer count whether new processes have subscribed to it."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from amqpmgr.config.model import Config
from amqpmgr.config.program import Queues
from amqpmgr.dispatcher.monitor.queue_monitor import QueueMonitor
from amqpmgr.dispatcher.monitor.queue_watcher import Watcher
from amqpmgr.dispatcher.monitor.subscriptions import connected_pids
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table

_INTERVAL = 0.05
_LINGERING = 1.0  # how long the broker may still count a process that has gone


class ConsumerCount:
    """Follows the queues of one batch.

    Any other process of ours may or may not count, and may leave just as a new one arrives. So
    an arrival is proved by a rise that was seen, or by a count too high to be anybody else.
    """

    def __init__(
        self, table: Table, watcher: Watcher[Any], queues: Queues, foreign_consumers: dict[str, int]
    ) -> None:
        """`strangers` carries over between batches: the consumers that are not ours, by queue."""
        self._table = table
        self._watcher = watcher
        self._queues = queues
        self._foreign_consumers = foreign_consumers
        self._before: dict[str, int] = {}
        self._ours_before: dict[str, set[Child]] = {}

    async def begin(self, old_queues: Collection[str]) -> list[int]:
        """The counts of the old processes' queues and the new ones'; none if nobody can say."""
        counts = await self._settled_counts({*self._queues, *old_queues})
        self._before = {queue: count for queue, count in counts.items() if queue in self._queues}
        for queue, count in self._before.items():
            ours = self._ours(queue, ())
            self._ours_before[queue] = set(ours)
            most = count - sum(process.is_live for process in ours.values())
            fewest = count - len(ours)  # if all that are draining still count
            self._foreign_consumers[queue] = max(
                fewest, min(self._foreign_consumers.get(queue, most), most)
            )
        return list(counts.values())

    async def await_arrival(self, started: Collection[Process], among_others: bool = False) -> None:
        """`among_others` who come and go, any rise will do, and so it proves nothing."""
        last = self._before
        rises = dict.fromkeys(last, 0)
        while any(process.wanted for process in started):
            if counts := await self._counts(self._queues):
                for queue, count in counts.items():
                    rises[queue] += max(count - last[queue], 0)
                last = counts
                new = {process for process in started if process.wanted}
                arrivals = (
                    max(
                        self._arrivals(queue, count, rises[queue], new), rises[queue] * among_others
                    )
                    for queue, count in last.items()
                )
                if all(arrived >= len(new) for arrived in arrivals):
                    return
            await asyncio.sleep(_INTERVAL)

    def _arrivals(self, queue: str, count: int, rises: int, new: Collection[Process]) -> int:
        """At least this many of the new processes have subscribed."""
        others = self._ours(queue, new)
        unexplained = count - self._foreign_consumers[queue] - len(others)
        draining = sum(not process.is_live for process in others.values())
        newcomers = len(others.keys() - self._ours_before[queue])
        # Rises alone would also count old consumers that had only reconnected.
        seen = min(rises - newcomers, unexplained + draining)
        return min(max(seen, unexplained), count)

    def _ours(self, queue: str, except_for: Collection[Process]) -> dict[Child, Process]:
        found = (p for p in self._table.processes if queue in p.queues)
        return {p.child: p for p in found if p.child and p not in except_for}

    async def _settled_counts(self, queues: Collection[str]) -> dict[str, int]:
        """One of ours that was taken for a stranger would hide a new process's arrival."""
        for _ in range(round(_LINGERING / _INTERVAL)):
            counts = await self._counts(queues)
            unexplained = (
                count - len(self._ours(queue, ())) - self._foreign_consumers.get(queue, 0)
                for queue, count in counts.items()
            )
            if max(unexplained, default=0) <= 0:
                break
            await asyncio.sleep(_INTERVAL)
        return counts

    async def _counts(self, queues: Collection[str]) -> dict[str, int]:
        if not await self._watcher.refresh(queues):
            return {}
        depths = {queue: self._watcher.depth(queue) for queue in queues}
        return {queue: depth.consumers if depth else 0 for queue, depth in depths.items()}


_INTERVAL = 0.2
_NEWS_TAKES = 0.7  # to hear of a process that another node has started


class SharedArrival:
    """There, a count that rose may be anybody's. Only the management API's list is proof."""

    def __init__(self, config: Config, count: ConsumerCount, monitor: QueueMonitor) -> None:
        self._config = config
        self._count = count
        self._monitor = monitor
        self._management = monitor.management
        self._missing_before: dict[str, int] = {}  # a restart must be able to mend that
        self._were_connected = False
        self.is_proof = False

    async def begin(self, old: Collection[Process]) -> None:
        """Finds out what could be seen of the old ones, which the new ones must then show too."""
        await _until(lambda: any(map(_is_listed, old)) or not any(map(self._may_be_listed, old)))
        self.is_proof = bool(self._management.latest) and any(map(_is_listed, old))
        self._were_connected = bool(connected_pids(self._config, old))
        self._missing_before = {
            n: q.subscribers.unidentified for n, q in self._monitor.queues.items()
        }

    async def await_arrival(self, new: Collection[Process]) -> None:
        def wanted() -> list[Process]:
            return [process for process in new if process.wanted]

        if self.is_proof:
            await _until(lambda: all(map(_is_listed, wanted())))
            return
        await self._count.await_arrival(new, among_others=True)
        if self._were_connected:
            await _until(lambda: len(connected_pids(self._config, wanted())) == len(wanted()))

        def is_counted() -> bool:
            return all(
                self._monitor.is_count_enough_for(wanted(), name, self._missing_before.get(name, 0))
                for name in {name for process in wanted() for name in process.queues}
            )

        while True:
            await _until(is_counted)
            await asyncio.sleep(_NEWS_TAKES)
            if is_counted():
                return

    def _may_be_listed(self, process: Process) -> bool:
        is_on_rabbitmq = process.program.broker == "amqp"
        return bool(is_on_rabbitmq and process.child and self._management.is_behind(process.child))


def _is_listed(process: Process) -> bool:
    return process.liveness.was_listed or process.stat("subscribed") is True


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_INTERVAL)
