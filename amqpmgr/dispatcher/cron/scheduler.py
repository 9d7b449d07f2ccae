"""Keeps each cron's place in its schedule, and has its runs published."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from amqpmgr.config.cron import Cron
from amqpmgr.control.status_text import span
from amqpmgr.dispatcher.admin_executor import AdminExecutor
from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.cron.ticks import due_tick, next_tick
from amqpmgr.dispatcher.fleet.state import FleetState
from amqpmgr.dispatcher.journal import Journal, Saved
from amqpmgr.dispatcher.logs.own_logs import NOTICE
from amqpmgr.dispatcher.monitor.queue_watcher import Watchers
from amqpmgr.dispatcher.service import Service
from amqpmgr.util.digests import random_hex
from amqpmgr.util.errors import Error, suggest
from amqpmgr.util.problems import TRY_CHECK, ErrorCode, Problem

_TOPIC = "crons"
_LONGEST_HANDOVER = 120.0  # ticks that were missed for longer become one, as after any downtime
_CORRECTION = 3 * 3600.0  # as in Debian's cron, a clock that is set back by more was simply wrong
_SLOW_CONFIRM = 15.0
_UNCONFIRMED = "its run is not confirmed yet, and may still arrive"


@dataclass
class _CronState:
    schedule: str
    after: float  # nothing is due up to this time
    last_run: float | None = None
    last_job: str | None = None
    last_skip: float | None = None
    skips: int = 0  # since the last run
    tick: int = 0  # the last that was published or skipped
    # After the clock was set back: once it shows the first time, nothing is due up to the second.
    covered: list[float] | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "_CronState":
        return cls(
            schedule=fields["schedule"],
            after=fields["after"],
            last_run=fields["last_run"],
            last_job=fields["last_job"],
            last_skip=fields["last_skip"],
            skips=fields["skips"],
            tick=fields["tick"],
            covered=fields.get("covered"),
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the form that is journalled and sent to other nodes."""
        fields = {
            "schedule": self.schedule,
            "after": self.after,
            "last_run": self.last_run,
            "last_job": self.last_job,
            "last_skip": self.last_skip,
            "skips": self.skips,
            "tick": self.tick,
        }
        # An older release cannot read an entry with `covered`, so it is left out if it can be.
        return fields | {"covered": self.covered} if self.covered else fields

    def follow_clock(self, now: float, missed: tuple[float, float] | None) -> bool:
        """Adjusts to a clock that was set back, and returns whether anything has changed.

        No tick strictly between the times in `missed` has run. If the clock is back among those,
        it had jumped over them, so they run now. After any other small step, the cron waits.
        """
        if self.after - now > _CORRECTION:
            # If this step is the mistake, the last run must not repeat when it is undone.
            self.resume(now, [self.after, self.after])
        elif missed and missed[0] <= now < missed[1] <= self.after:
            self.resume(now, [missed[1], self.after])
        elif self.covered and now >= self.covered[0]:
            self.after, self.covered = max(self.after, self.covered[1]), None
        else:
            return False
        return True

    def resume(self, now: float, covered: list[float]) -> None:
        self.after, self.tick, self.covered = now, min(self.tick, int(now)), covered
        self.last_run = self.last_run and min(self.last_run, round(now, 3))
        self.last_skip = self.last_skip and min(self.last_skip, round(now, 3))


class Scheduler(Service):
    def __init__(
        self,
        context: Context,
        admin_executor: AdminExecutor,
        watchers: Watchers,
        journal: Journal,
        fleet: FleetState,
    ) -> None:
        self._context = context
        self._admin_executor = admin_executor
        self._watchers = watchers
        self._journal = journal
        self._places: dict[str, _CronState] = {}
        self._next: dict[str, int] = {}
        self._missed: dict[str, tuple[float, float]] = {}  # the last span whose ticks did not run
        self._firing: dict[str, asyncio.Task[None]] = {}
        self._errors: dict[str, str] = {}
        self._fleet = fleet
        fleet.share(_TOPIC, self._shared_places)
        fleet.subscribe(_TOPIC, self._follow_peer)

    def restore(self, saved: Saved) -> None:
        for name, fields in saved.entries["cron"].items():
            self._places[name] = _CronState.from_json(fields)
            self._save(name)

    def start(self) -> None:
        self._context.run_in_background(self._run())

    def problems(self) -> Iterator[Problem]:
        for name, why in self._errors.items():
            summary = f"cron {name} is overdue: {why}"
            yield Problem(ErrorCode.CRON_OVERDUE, summary, {"cron": name}, TRY_CHECK)

    async def _run(self) -> None:
        while not self._context.is_closing:
            self._follow_config()
            now = time.time()
            self._firing = {name: task for name, task in self._firing.items() if not task.done()}
            for name, tick in self._next.items():
                if tick <= now and name not in self._firing and self._is_ours(name):
                    self._firing[name] = asyncio.create_task(self._fire_due(name))
            await asyncio.sleep(1.001 - time.time() % 1)

    async def run_now(self, name: str, by: str) -> dict[str, Any]:
        self._follow_config()
        crons = self._context.config.crons
        if name not in crons:
            raise Error(f"there is no cron {name[:100]!r}{suggest(name, crons)}")
        if not crons[name].runs_on(node := self._context.config.common.node):
            return {"id": None, "done": f"published nothing: {name} does not list {node}"}
        firing = asyncio.create_task(self._fire(crons[name], random_hex(6), by))
        if not (await asyncio.wait([firing], timeout=_SLOW_CONFIRM))[0]:
            firing.add_done_callback(partial(self._log_late_failure, name))
            raise Error(f"cron {name}: {_UNCONFIRMED}")
        job_id, is_new = firing.result()
        if not is_new:
            raise Error(f"{name} was skipped: {_why_skipped(job_id)}")
        return {"id": job_id, "done": f"published {name}" + (f" as job {job_id}" if job_id else "")}

    async def described(self) -> list[dict[str, Any]]:
        self._follow_config()
        ids = [place.last_job for place in self._places.values() if place.last_job]
        states: dict[str | None, str] = {}
        with suppress(Error):
            states |= (
                await self._admin_executor.do(lambda admin: admin.jobs.states(ids)) if ids else {}
            )
        self._follow_config()
        config = self._context.config
        return [
            {
                "name": name,
                "schedule": place.schedule,
                "task": cron.task,
                "queue": cron.queue_on(config.common.node),
                "last_run": place.last_run,
                "last_job": place.last_job,
                "last_state": states.get(place.last_job),
                "last_skip": place.last_skip,
                "skips": place.skips,
                "scope": cron.scope,
                "next_run": self._next[name] if cron.runs_on(config.common.node) else None,
                "trouble": self._why_overdue(cron),
            }
            for name, cron in sorted(config.crons.items())
            for place in [self._places[name]]
        ]

    def _why_overdue(self, cron: Cron) -> str | None:
        is_due = self._next[cron.name] <= time.time() and self._is_ours(cron.name)
        outage = self._watchers.of(self._context.config.broker_of_cron(cron)).error
        return (outage if is_due else None) or self._errors.get(cron.name)

    def _follow_config(self) -> None:
        crons = self._context.config.crons
        for name in self._places.keys() - crons.keys():
            for known in (self._places, self._next, self._missed, self._errors):
                known.pop(name, None)
            self._journal.put("cron", name, None)
        for name, cron in crons.items():
            schedule = _schedule_text(cron)
            place = self._places.setdefault(name, _CronState("", 0))
            if place.schedule != schedule:  # a new schedule has missed nothing
                place.schedule, place.after = schedule, time.time()
                place.covered = None
                self._start_over(name)
            if place.follow_clock(time.time(), self._missed.get(name)):
                self._start_over(name)
            if name not in self._next:
                self._next[name] = next_tick(cron, place.after)

    def _start_over(self, name: str) -> None:
        for known in (self._next, self._missed, self._errors):
            known.pop(name, None)
        self._save(name)

    def _is_ours(self, name: str) -> bool:
        config = self._context.config
        if (cron := config.crons[name]).scope == "once":
            return self._fleet.leads(_TOPIC, name)
        return cron.runs_on(config.common.node)

    def _shared_places(self) -> dict[str, Any]:
        crons = self._context.config.crons
        once = (name for name in self._places if name in crons and crons[name].scope == "once")
        return {name: self._places[name].to_json() for name in once}

    def _follow_peer(self, places: dict[str, Any]) -> None:
        """So that whoever leads next goes on from the last tick."""
        now = time.time()
        for name, theirs in places.items():
            ours = self._places.get(name)
            if not ours or ours.schedule != theirs["schedule"]:
                continue
            if _ran_early(ours.tick, theirs.get("covered"), now):
                ours.resume(now, theirs["covered"])
                self._start_over(name)
            if theirs["tick"] - now > _CORRECTION or _ran_early(theirs["tick"], ours.covered, now):
                continue  # that node has yet to notice that the clock was set back
            if (theirs["tick"], theirs["last_run"] or 0) > (ours.tick, ours.last_run or 0):
                ours.last_run, ours.last_job = theirs["last_run"], theirs["last_job"]
                ours.last_skip, ours.skips = theirs["last_skip"], theirs["skips"]
                self._pass(name, theirs["tick"], theirs["tick"])

    async def _fire_due(self, name: str) -> None:
        while due := self._due(name):
            cron, tick, after = due
            missed = (self._places[name].after, tick) if tick > self._next[name] else None
            loop = asyncio.get_running_loop()
            slow = loop.call_later(_SLOW_CONFIRM, self._note_error, name, _UNCONFIRMED)
            try:
                await self._fire(cron, str(tick), None)
            except (Error, ValueError) as error:
                self._note_error(name, str(error))
                break
            finally:
                slow.cancel()
            if missed:
                self._missed[name] = missed
            self._pass(name, tick, after)
        if due:
            await asyncio.sleep(1)

    def _note_error(self, name: str, why: str) -> None:
        if name not in self._errors:
            self._context.events.emit("failed", name, why, "cron", logging.ERROR)
        self._errors[name] = why

    def _log_late_failure(self, name: str, firing: asyncio.Task[Any]) -> None:
        if not firing.cancelled() and (error := firing.exception()):
            self._context.events.emit("failed", name, str(error), "cron", logging.ERROR)

    def _due(self, name: str) -> tuple[Cron, int, float] | None:
        """The tick to publish, and the time up to which that leaves nothing due."""
        config, now = self._context.config, time.time()
        self._follow_config()  # after `now` is read, so that no tick up to then is still covered
        cron, place = config.crons.get(name), self._places.get(name)
        if not cron or not place or not (tick := due_tick(cron, place.after, now)):
            return None
        if self._watchers.of(config.broker_of_cron(cron)).error or not self._is_ours(name):
            return None  # `status` tells of a broker that is away
        first = self._next[name]
        if self._fleet.is_fleet and cron.overlap and now - first < _LONGEST_HANDOVER:
            return cron, first, first
        return cron, tick, now

    def _pass(self, name: str, tick: int, after: float) -> None:
        if place := self._places.get(name):
            place.tick, place.after = max(place.tick, tick), max(place.after, after)
            self._errors.pop(name, None)
            self._next.pop(name, None)
            self._save(name)

    async def _fire(self, cron: Cron, run: str, by: str | None) -> tuple[str | None, bool]:
        place, node = self._places[cron.name], self._context.config.common.node
        job_id = f"cron-{cron.series_on(node)}-{run}"
        if place.covered:  # a run under the wrong clock may have had this id
            job_id = await self._admin_executor.do(lambda admin: admin.jobs.unused_id(job_id))
        found, is_new = await self._admin_executor.do(
            lambda admin: admin.crons.fire(cron, node, job_id)
        )
        now = time.time()
        if cron.scope == "once":
            self._fleet.broadcast_soon()
        events = self._context.events
        if is_new:
            place.last_run, place.last_job, place.skips = round(now, 3), found, 0
            if by:
                events.emit("command", cron.name, "cron run", by, NOTICE)
        elif not by:
            place.last_skip, place.skips = round(now, 3), place.skips + 1
            if place.skips & (place.skips - 1) == 0:  # ever more rarely
                streak = f" {place.skips} times in a row" * (place.skips > 1)
                text = f"skipped{streak}: {_why_skipped(found)}"
                events.emit("skipped", cron.name, text, "cron", logging.WARNING)
        self._save(cron.name)
        return found, is_new

    def _save(self, name: str) -> None:
        if place := self._places.get(name):
            self._journal.put("cron", name, place.to_json())


def _ran_early(tick: int, covered: list[float] | None, now: float) -> bool:
    return covered is not None and now < covered[0] <= tick <= covered[1]


def _schedule_text(cron: Cron) -> str:
    return f"every {span(cron.every)}" if cron.every else f"{cron.schedule} ({cron.timezone})"


def _why_skipped(job_id: str | None) -> str:
    return f"job {job_id} still waits or runs" if job_id else "its queue still has a message"
