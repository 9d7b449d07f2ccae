"""Tells from a queue's consumer count whether new processes have subscribed to it."""

import asyncio
from collections.abc import Collection
from typing import Any

from amqpmgr.config.program import Queues
from amqpmgr.dispatcher.monitor.queue_watcher import Watcher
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
