"""Records the figures behind the charts in SQLite, and keeps them for a day."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from amqpmgr.util import files
from amqpmgr.util.errors import Error
from amqpmgr.web.daemon import DaemonClient

FORMAT = 1
INTERVAL = 10
_PRUNE_INTERVAL = 600


class Span(NamedTuple):
    seconds: int  # that a chart covers
    step: int  # seconds in one bucket


SPANS = {"hour": Span(3600, INTERVAL), "day": Span(86400, 240)}
_COUNTERS = ("handled", "failed", "handling_seconds")
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS buckets (
        step, program, time, ready, running, seconds, handled, failed, handling_seconds,
        PRIMARY KEY (step, program, time)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS marks (program, time, text, PRIMARY KEY (program, time, text))
        WITHOUT ROWID;
    PRAGMA user_version = {FORMAT};
"""
# A bucket keeps the worst backlog and the fewest processes, since an average would hide a fault.
_ADD = """
    INSERT INTO buckets VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (step, program, time) DO UPDATE SET
        ready = coalesce(max(ready, excluded.ready), ready, excluded.ready),
        running = min(running, excluded.running),
        seconds = seconds + excluded.seconds,
        handled = coalesce(handled + excluded.handled, handled, excluded.handled),
        failed = coalesce(failed + excluded.failed, failed, excluded.failed),
        handling_seconds = coalesce(
            handling_seconds + excluded.handling_seconds,
            handling_seconds,
            excluded.handling_seconds
        )
"""
_READ = """
    SELECT time, ready, running, handled / seconds AS rate, failed / seconds AS failure_rate,
        handling_seconds / (handled + failed) AS handling_seconds
    FROM buckets WHERE step = ? AND program = ? AND time BETWEEN ? AND ? ORDER BY time
"""
_READ_MARKS = """
    SELECT time, text FROM marks WHERE program = ? AND time > ? ORDER BY time DESC LIMIT 1000
"""
_DECISION_EVENTS = ("scaled", "not_scaled")

log = logging.getLogger(__name__)


class History:
    def __init__(self, path: str, daemon: DaemonClient) -> None:
        self._path = path
        self._daemon = daemon
        self._last: dict[str, dict[str, Any]] = {}
        self._last_at = 0.0
        self._last_event = 0

    async def record_forever(self) -> None:
        has_failed = False
        while True:
            try:
                with suppress(Error):  # while the dispatcher is away, the charts have a gap
                    programs = (await self._daemon.query("programs"))["programs"]
                    self.record(programs, time.time(), time.monotonic())
                    await self.record_decisions()
                has_failed = False
            except sqlite3.Error as error:
                if not has_failed:
                    log.warning("cannot keep the charts' history in %s: %s", self._path, error)
                has_failed = True
            await asyncio.sleep(INTERVAL - time.time() % INTERVAL + 0.1)

    def record(self, programs: Iterable[dict[str, Any]], now: float, monotonic: float) -> None:
        last, self._last = self._last, {program["name"]: program for program in programs}
        elapsed, self._last_at = monotonic - self._last_at, monotonic
        rows = []
        for name, program in self._last.items():
            increases = [_increase(last.get(name, {}).get(key), program[key]) for key in _COUNTERS]
            seconds = 0.0 if increases[0] is None else float(elapsed)
            figures = program["ready"], program["running"], seconds, *increases
            rows += [(step, name, int(now // step * step), *figures) for _, step in SPANS.values()]
        with self._database as database:
            database.executemany(_ADD, rows)
            if now % _PRUNE_INTERVAL < INTERVAL or not last:
                for seconds, step in SPANS.values():
                    expired = "DELETE FROM buckets WHERE step = ? AND time < ?"
                    database.execute(expired, (step, now - seconds - step))
                database.execute("DELETE FROM marks WHERE time < ?", [now - SPANS["day"].seconds])

    async def record_decisions(self) -> None:
        """Copies the autoscaler's decisions from the event log, which may not keep them a day."""
        events = (await self._daemon.query("events", after=self._last_event))["events"]
        marks = [
            (e["subject"], e["time"], e["text"]) for e in events if e["kind"] in _DECISION_EVENTS
        ]
        with self._database as database:
            database.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?, ?)", marks)
        self._last_event = events[-1]["id"] if events else self._last_event

    def decisions(self, program: str, span: Span, now: float) -> list[dict[str, Any]]:
        return self._select(_READ_MARKS, program, now - span.seconds)[::-1]

    def read(self, program: str, span: Span, now: float) -> list[dict[str, Any]]:
        return self._select(_READ, span.step, program, now - span.seconds, now)

    def _select(self, query: str, *values: object) -> list[dict[str, Any]]:
        try:
            rows = self._database.execute(query, values)
        except sqlite3.Error as error:
            raise Error(f"cannot read {self._path}: {error}") from None
        return [dict(row) for row in rows]

    @cached_property
    def _database(self) -> sqlite3.Connection:
        try:
            return self._open()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise
            log.warning("%s is damaged, so the charts start afresh", self._path)
            files.remove(self._path)
            return self._open()

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path)
        database.row_factory = sqlite3.Row
        if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
            raise sqlite3.InterfaceError("a newer amqpmgr wrote it")
        database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
        return database


def _increase(before: float | None, now: float | None) -> float | None:
    """Returns how much a counter grew, or None if it is unknown or a new dispatcher reset it."""
    return None if before is None or now is None or now < before else now - before
