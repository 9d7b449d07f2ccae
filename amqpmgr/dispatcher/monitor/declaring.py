"""Has the config's queues declared before a consumer can declare them in its own way."""

import asyncio

from amqpmgr.config.destinations import Destinations
from amqpmgr.dispatcher.monitor.queue_watcher import QueueWatcher
from amqpmgr.dispatcher.supervisor.process import Process

_PATIENCE = 3.0  # supervision must not depend on the broker


class Declaring:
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
