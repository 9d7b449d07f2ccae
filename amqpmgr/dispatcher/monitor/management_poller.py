"""Polls RabbitMQ's management API, and keeps its latest answers."""

import asyncio
import logging
import time
from functools import partial

from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.monitor.management_snapshot import (
    API_LAG,
    BrokerFacts,
    ConnectionStats,
    ManagementSnapshot,
    fetch_facts,
    fetch_snapshot,
)
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.table import Table
from amqpmgr.util.errors import Error, NoStatisticsError
from amqpmgr.util.threads import in_thread

_INTERVAL = 2.5
_QUEUES_PER_SECOND = 70  # so with many queues, the API is polled less often
_RETRY_DELAY = 10.0

log = logging.getLogger(__name__)


class ManagementPoller:
    def __init__(self, context: Context, table: Table) -> None:
        self._context = context
        self._table = table
        self.latest: ManagementSnapshot | None = None
        self.facts: BrokerFacts | None = None
        self.error: str | None = None
        self._began_at = time.monotonic()

    def snapshot_for(self, broker: str) -> ManagementSnapshot | None:
        """Returns the latest snapshot, unless the API does not describe that broker."""
        return self.latest if broker == "amqp" else None

    def is_behind(self, child: Child) -> bool:
        """Returns whether the child may be subscribed, although the API does not list it yet."""
        is_working = bool(self._context.config.amqp.management_url) and not self.error
        observed_for = min(child.uptime, time.monotonic() - self._began_at)
        return is_working and observed_for < API_LAG + _INTERVAL

    async def run(self) -> None:
        while True:
            commands = {
                process.pid: process
                for process in self._table.processes
                if process.pid and process.queues and not process.program.is_worker
            }
            facts = None
            try:
                fetch = partial(fetch_facts, self._context.config.destinations)
                self.facts = facts = await in_thread("management", fetch)
                snapshot = partial(fetch_snapshot, self._context.config.amqp, list(commands))
                self.latest, self.error = await in_thread("management", snapshot), None
                pause = max(_INTERVAL, len(self.latest.queues) / _QUEUES_PER_SECOND)
            except NoStatisticsError as error:  # only commands need them, since workers report
                warning = f"{error}, so it cannot show which command has stalled"
                self.latest, self.error, pause = None, warning if commands else None, _INTERVAL
            except Error as error:
                self.facts = facts
                if not self.error:
                    log.warning("%s", error)
                self.latest, self.error, pause = None, str(error), _RETRY_DELAY
            connections = self.latest.connections if self.latest else {}
            for pid, process in commands.items():
                if process.pid == pid and not process.has_reported_work:
                    stats = connections.get(pid, ConnectionStats())
                    process.liveness.note_work(stats.unacked > 0, stats.traffic, time.monotonic())
            await asyncio.sleep(pause)
