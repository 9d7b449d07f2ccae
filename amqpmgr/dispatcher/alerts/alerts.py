"""Turns conditions, which come and go with each round, into one beginning and one end."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from amqpmgr.config.alert import Alert
from amqpmgr.dispatcher.alerts.conditions import Condition, Conditions
from amqpmgr.dispatcher.alerts.notification import Notification
from amqpmgr.dispatcher.alerts.notifier import Notifier
from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.journal import Journal, Saved
from amqpmgr.dispatcher.service import Service
from amqpmgr.util.problems import Problem, WarningCode

Key = tuple[str, str, str]  # the alert, the kind and the subject

# These have had their wait, or may be mended before another is over.
_AT_ONCE = ("stall", "not_moving", "dead_letters", "delay_stuck")


@dataclass
class _Episode:
    began: float
    seen_at: float
    notification: Notification | None = None  # once it has fired


class Alerts(Service):
    def __init__(self, context: Context, journal: Journal) -> None:
        self._context = context
        self._journal = journal
        self._episodes: dict[Key, _Episode] = {}
        self._notifiers: dict[str, Notifier] = {}

    def restore(self, saved: Saved) -> None:
        """What the last dispatcher began, this one ends."""
        now = time.monotonic()
        for fields in saved.entries["alert"].values():
            notification = Notification.from_json(fields)
            self._episodes[notification.key] = _Episode(now, now, notification)
            self._save(notification)

    @property
    def firing(self) -> list[dict[str, Any]]:
        return [
            episode.notification.to_json()
            for episode in self._episodes.values()
            if episode.notification
        ]

    def problems(self) -> Iterator[Problem]:
        for name, notifier in self._notifiers.items():
            if notifier.error:
                yield Problem(WarningCode.ALERT_UNDELIVERED, notifier.error, {"alert": name})

    def update(self, now: float, conditions: Conditions) -> None:
        alerts, found = self._context.config.alerts, list(conditions.find(now))
        for alert in alerts.values():
            for condition in _chosen(alert, (*found, *conditions.long_waits(alert, now))):
                if not conditions.is_hidden(condition.kind, condition.subject):
                    self._note(alert, condition, now)
        for key, episode in list(self._episodes.items()):
            name, kind, subject = key
            if name not in alerts:
                del self._episodes[key]
                self._journal.put("alert", key, None)
            elif episode.notification and conditions.is_hidden(kind, subject):
                episode.seen_at = now
            elif now - episode.seen_at > (alerts[name].after if episode.notification else 0):
                del self._episodes[key]
                if episode.notification:
                    self._send(episode.notification.resolved(), logging.INFO)

    def _note(self, alert: Alert, condition: Condition, now: float) -> None:
        key = alert.name, condition.kind, condition.subject
        episode = self._episodes.setdefault(key, _Episode(now, now))
        episode.seen_at = now
        lasted = now - episode.began
        if not episode.notification and (condition.kind in _AT_ONCE or lasted >= alert.after):
            config = self._context.config
            text = config.redact(condition.text)
            episode.notification = Notification.begun(*key, config.common.node, text, lasted)
            self._send(episode.notification, logging.WARNING)

    def _send(self, notification: Notification, level: int) -> None:
        self._context.events.emit("alert", notification.alert, notification.text, level=level)
        if notification.alert not in self._notifiers:
            self._notifiers[notification.alert] = Notifier(self._context, self._save)
        self._notifiers[notification.alert].send(notification)

    def _save(self, notification: Notification) -> None:
        """Only once it is delivered, so that a crash repeats a notice rather than losing it."""
        self._journal.put(
            "alert", notification.key, notification.to_json() if notification.is_firing else None
        )


def _chosen(alert: Alert, conditions: Iterable[Condition]) -> Iterator[Condition]:
    for condition in conditions:
        concerns_all = condition.kind.startswith(("broker_", "node_", "delay_"))
        is_ours = not alert.programs or not condition.programs.isdisjoint(alert.programs)
        if condition.kind in alert.when and (concerns_all or is_ours):
            yield condition
