"""Notices when a broker goes away, and hurries the processes in back-off when it is back."""

import logging
import random
from typing import Any

from amqpmgr.control.protocol import State
from amqpmgr.control.status_text import moment
from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.monitor.queue_watcher import Watcher
from amqpmgr.dispatcher.supervisor.table import Table

_SPREAD = 2.0  # so that they do not all connect in one instant
_NAMES = {"amqp": "broker", "beanstalk": "beanstalkd"}


class Outage:
    def __init__(self, context: Context, table: Table, broker: str, watcher: Watcher[Any]) -> None:
        self._context = context
        self._table = table
        self._broker = broker
        self._watcher = watcher
        self._told: float | None = None  # the start of the last outage that is in the events
        self._is_under_way = False

    def check(self) -> None:
        events, name = self._context.events, _NAMES[self._broker]
        if (since := self._watcher.trouble_since) != self._told:  # it may be over already
            self._told, self._is_under_way = since, True
            text = self._watcher.trouble or "it was away for a moment"
            events.emit("broker_away", name, text, level=logging.WARNING)
        if self._is_under_way and not self._watcher.trouble:
            self._is_under_way = False
            waiting = [p for p in self._table.processes if p.state == State.BACKOFF]
            waiting = [p for p in waiting if p.program.broker == self._broker]
            events.emit("broker_back", name, f"is back; {len(waiting)} in back-off start now")
            for process in waiting:
                process.hurry(random.uniform(0, _SPREAD))

    @property
    def summary(self) -> str | None:
        trouble, since = self._watcher.trouble, self._watcher.trouble_since
        if not trouble or not since:
            return None
        return f"{_NAMES[self._broker]} unreachable since {moment(since)}: {trouble}"
