"""Turns conditions, which come and go with each round, into one beginning and one end."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from amqpmgr.config.alert import Alert
from amqpmgr.dispatcher.alerts.conditions import Condition, Conditions
from amqpmgr.dispatcher.alerts.courier import Courier
from amqpmgr.dispatcher.alerts.notice import Notice
from amqpmgr.dispatcher.deploy.replacements import InBackground
from amqpmgr.dispatcher.supervisor.journal import Journal, Saved
from amqpmgr.dispatcher.supervisor.table import Table

Key = tuple[str, str, str]  # the alert, the kind and the subject

# These have had their wait, or may be mended before another is over.
_AT_ONCE = ("stall", "not_moving", "dead_letters", "delay_stuck")


@dataclass
class _Episode:
    began: float
    seen_at: float
    notice: Notice | None = None  # once it has fired


class Alerts:
    def __init__(self, table: Table, journal: Journal, in_background: InBackground) -> None:
        self._table = table
        self._journal = journal
        self._in_background = in_background
        self._episodes: dict[Key, _Episode] = {}
        self._couriers: dict[str, Courier] = {}

    def restore(self, saved: Saved) -> None:
        """What the last dispatcher began, this one ends."""
        now = time.monotonic()
        for fields in saved.entries["alert"].values():
            notice = Notice(**fields)
            self._episodes[notice.key] = _Episode(now, now, notice)
            self._save(notice)

    @property
    def firing(self) -> list[dict[str, Any]]:
        return [episode.notice._asdict() for episode in self._episodes.values() if episode.notice]

    @property
    def troubles(self) -> Iterator[str]:
        return (courier.trouble for courier in self._couriers.values() if courier.trouble)

    def update(self, now: float, conditions: Conditions) -> None:
        alerts, found = self._table.config.alerts, list(conditions.find(now))
        for alert in alerts.values():
            for condition in _chosen(alert, (*found, *conditions.long_waits(alert, now))):
                if not conditions.is_hidden(condition.kind, condition.subject):
                    self._note(alert, condition, now)
        for key, episode in list(self._episodes.items()):
            name, kind, subject = key
            if name not in alerts:
                del self._episodes[key]
                self._journal.put("alert", key, None)
            elif episode.notice and conditions.is_hidden(kind, subject):
                episode.seen_at = now
            elif now - episode.seen_at > (alerts[name].after if episode.notice else 0):
                del self._episodes[key]
                if episode.notice:
                    self._send(episode.notice.resolved(), logging.INFO)

    def _note(self, alert: Alert, condition: Condition, now: float) -> None:
        key = alert.name, condition.kind, condition.subject
        episode = self._episodes.setdefault(key, _Episode(now, now))
        episode.seen_at = now
        lasted = now - episode.began
        if not episode.notice and (condition.kind in _AT_ONCE or lasted >= alert.after):
            config = self._table.config
            text = config.redact(condition.text)
            episode.notice = Notice.begun(*key, config.common.node, text, lasted)
            self._send(episode.notice, logging.WARNING)

    def _send(self, notice: Notice, level: int) -> None:
        self._table.events.emit("alert", notice.alert, notice.text, level=level)
        if notice.alert not in self._couriers:
            self._couriers[notice.alert] = Courier(self._table, self._in_background, self._save)
        self._couriers[notice.alert].send(notice)

    def _save(self, notice: Notice) -> None:
        """Only once it is delivered, so that a crash repeats a notice rather than losing it."""
        self._journal.put("alert", notice.key, notice._asdict() if notice.is_firing else None)


def _chosen(alert: Alert, conditions: Iterable[Condition]) -> Iterator[Condition]:
    for condition in conditions:
        concerns_all = condition.kind.startswith(("broker_", "node_", "delay_"))
        is_ours = not alert.programs or not condition.programs.isdisjoint(alert.programs)
        if condition.kind in alert.when and (concerns_all or is_ours):
            yield condition
