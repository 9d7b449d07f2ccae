"""Tells from a queue's consumer count whether new processes have subscribed to it."""

import asyncio

from amqpmgr.config.program import Queues
from amqpmgr.dispatcher.process import Process, State
from amqpmgr.dispatcher.queue_watcher import QueueWatcher
from amqpmgr.dispatcher.table import Table

_INTERVAL = 0.05


class ConsumerCount:
    """Follows the queues of one pool through a restart.

    A draining process may or may not still count, and may leave just as a new one arrives. So
    an arrival is taken as proved by a rise that was seen, or by a count too high to be otherwise.
    """

    def __init__(self, table: Table, watcher: QueueWatcher, queues: Queues) -> None:
        self._table = table
        self._watcher = watcher
        self._queues = queues
        self._ours: dict[str, list[Process]] = {}
        self._before: dict[str, int] = {}
        self._steady: dict[str, int] = {}  # the count without any that are draining

    async def begin_batch(self) -> bool:
        """False if the broker cannot say."""
        self._before = await self._counts()
        for queue, count in self._before.items():
            self._ours[queue] = [p for p in self._table.processes if queue in p.queues]
            known = self._steady.get(queue, count) if self._draining(queue) else count
            self._steady[queue] = min(count, known)
        return bool(self._before)

    @property
    def has_any(self) -> bool:
        return all(self._before.values())

    @property
    def covers_ours(self) -> bool:
        """There is a consumer for each of our live processes, so they are taken to be those."""
        return self.has_any and all(
            count >= sum(process.is_live for process in self._ours[queue])
            for queue, count in self._before.items()
        )

    async def rise_by(self, expected: int) -> None:
        last = self._before
        rises = dict.fromkeys(last, 0)
        floors = {queue: count - self._draining(queue) for queue, count in last.items()}

        def arrivals(queue: str, count: int) -> int:
            seen = min(rises[queue], count - floors[queue])  # not those that only reconnected
            return max(seen, count - self._steady[queue] - self._draining(queue))

        while not all(arrivals(queue, count) >= expected for queue, count in last.items()):
            await asyncio.sleep(_INTERVAL)
            counts = await self._counts() or last
            for queue, count in counts.items():
                rises[queue] += max(count - last[queue], 0)
            last = counts

    async def recover(self) -> None:
        """Returns once the count is back where it was before the old processes stopped."""
        while True:
            counts = await self._counts()
            if counts and all(n >= max(self._steady[queue], 1) for queue, n in counts.items()):
                return
            await asyncio.sleep(_INTERVAL)

    def _draining(self, queue: str) -> int:
        return sum(process.state == State.STOPPING for process in self._ours[queue])

    async def _counts(self) -> dict[str, int]:
        if not await self._watcher.refresh(self._queues):
            return {}
        depths = {queue: self._watcher.depth(queue) for queue in self._queues}
        return {queue: depth.consumers if depth else 0 for queue, depth in depths.items()}
