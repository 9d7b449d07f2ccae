"""One round a second: look at the queues, then let each policy act on what was seen."""

import logging
import time
from collections.abc import Callable

from amqpmgr.dispatcher.alerts.alerts import Alerts
from amqpmgr.dispatcher.alerts.conditions import Conditions
from amqpmgr.dispatcher.autoscale.autoscaler import Autoscaler
from amqpmgr.dispatcher.deploy.replacements import Replacements
from amqpmgr.dispatcher.deploy.stalls import Stalls
from amqpmgr.dispatcher.monitor.queue_monitor import QueueMonitor
from amqpmgr.dispatcher.supervisor.table import Table

_INTERVAL = 1.0
_LONGEST_GAP = 4.0  # after a longer one, it is we who were frozen

log = logging.getLogger(__name__)


class ControlLoop:
    def __init__(
        self,
        table: Table,
        monitor: QueueMonitor,
        autoscaler: Autoscaler,
        replacements: Replacements,
        conditions: Conditions,
        alerts: Alerts,
    ) -> None:
        self._table = table
        self.monitor = monitor
        self.autoscaler = autoscaler
        self.conditions = conditions
        self.alerts = alerts
        self._stalls = Stalls(table, replacements)
        self._last_at = time.monotonic()

    async def run(self, is_over: Callable[[], bool], are_reports_lost: Callable[[], bool]) -> None:
        while not is_over():
            try:
                await self._round(is_over, are_reports_lost())
            except Exception:  # one bad round must not end the watching for good
                log.exception("a round of watching the queues failed")
            await self.monitor.pause(_INTERVAL)

    async def _round(self, is_over: Callable[[], bool], are_reports_lost: bool) -> None:
        table, monitor = self._table, self.monitor
        self.conditions.upkeep.follow()
        await self.conditions.look()
        pools = await monitor.look()
        if is_over():
            return
        now = time.monotonic()
        is_blind, self._last_at = are_reports_lost or now - self._last_at > _LONGEST_GAP, now
        if is_blind or any(watcher.trouble for watcher in monitor.watchers):
            for process in table.processes:
                if is_blind or monitor.watchers.of(process.program.broker).trouble:
                    process.liveness.restart_clocks(now)
        self._stalls.check(now, pools)
        self.autoscaler.keep_only(monitor.pools)
        self.autoscaler.adjust(now, pools)
        if table.config.alerts or self.alerts.firing:
            self.alerts.update(now, self.conditions)
