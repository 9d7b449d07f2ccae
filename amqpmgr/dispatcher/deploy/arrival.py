"""Tells whether new commands have subscribed, where other nodes may consume the same queue."""

import asyncio
from collections.abc import Callable, Collection

from amqpmgr.config.model import Config
from amqpmgr.dispatcher.deploy.consumer_count import ConsumerCount
from amqpmgr.dispatcher.monitor.queue_monitor import QueueMonitor
from amqpmgr.dispatcher.monitor.subscriptions import connected_pids
from amqpmgr.dispatcher.supervisor.process import Process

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
