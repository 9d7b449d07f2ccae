"""Replaces processes a few at a time, and only with ones that have shown that they work."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from math import ceil
from weakref import WeakValueDictionary

from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.deploy.batch import RestartBatch
from amqpmgr.dispatcher.deploy.readiness import StartResults, abbreviate, await_starts, failures
from amqpmgr.dispatcher.deploy.subscription import (
    ConsumerCountCheck,
    ReportCheck,
    SharedQueueCheck,
    SubscriptionCheck,
)
from amqpmgr.dispatcher.monitor.queue_monitor import QueueMonitor
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table, has_stopped

_BATCHES = 4
_PAUSE_AFTER_FAILURE = 60.0


@dataclass
class Restart:
    """A request for a restart. Its last three fields collect the result."""

    by: str  # who asked, for the event log
    progress: Callable[[str], None] = lambda text: None
    batch_size: int | None = None
    # Called just before a process is replaced, since another restart may have done the work.
    is_needed: Callable[[Process], bool] = lambda member: True
    loads_new_code: bool = True  # if False, a program with `preload` reuses its fork server
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    draining: list[Process] = field(default_factory=list)


class Restarter:
    def __init__(self, context: Context, table: Table, monitor: QueueMonitor) -> None:
        self._context = context
        self._table = table
        self._monitor = monitor
        self._foreign_consumers: dict[str, int] = {}
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def is_rolling(self, pool: Pool) -> bool:
        return bool((lock := self._locks.get(_lock_key(pool))) and lock.locked())

    def run(self, members: Iterable[Process], restart: Restart) -> Awaitable[None]:
        """Starts the members that are down at once, and returns an awaitable that does the rest."""
        by_pool: dict[Pool, list[int]] = defaultdict(list)
        idle = []
        for member in members:
            if member.is_live:
                by_pool[self._table.processes[member]].append(member.lineage)
            else:
                idle.append(member)
        if restart.loads_new_code:
            pools = (*by_pool, *(self._table.processes[member] for member in idle))
            self._table.preloading.outdate(pool.program.name for pool in pools)
        self._table.start(idle, restart.by)
        return self._finish(by_pool, await_starts(idle), restart)

    async def _finish(
        self, by_pool: dict[Pool, list[int]], starts: StartResults, restart: Restart
    ) -> None:
        await asyncio.gather(*(self._restart_pool(*item, restart) for item in by_pool.items()))
        restart.errors += failures("start", await starts)
        # Outside the pool's lock, so that one slow drain holds up no other restart.
        await asyncio.gather(*(process.until(has_stopped) for process in restart.draining))

    async def _restart_pool(self, pool: Pool, lineages: list[int], restart: Restart) -> None:
        program, total = pool.program, len(lineages)
        size = restart.batch_size or (ceil(total / _BATCHES) if program.overlap else 1)
        async with self._locks.setdefault(_lock_key(pool), asyncio.Lock()):
            # Without overlap, each try at code that cannot start would cost one more process.
            if not program.overlap and (failing := await _failing_members(pool)):
                text = f"{failing} cannot start, so no other is stopped; mend or stop that first"
                self._fail(pool, restart, text)
                return
            is_verified, replaced = True, 0
            for first in range(0, total, size):
                batch = RestartBatch(self._table, pool, self._check_for(pool), restart.by)
                await batch.run(lineages[first : first + size], restart.is_needed)
                restart.draining += batch.draining
                is_verified &= batch.is_verified
                if errors := failures("restart", batch.results):
                    live = sum(member.is_live for member in pool.members.values())
                    text = f"the restart stopped after {replaced} of {total}; {live} go on serving"
                    self._fail(pool, restart, text, *errors)
                    return
                if names := [result.name for result in batch.results]:
                    replaced += len(names)
                    restart.progress(f"{pool}: {replaced}/{total} replaced ({abbreviate(names)})")
        members = map(self._table.member, lineages)
        if stopped := sum(not member or not member.wanted for member in members):
            restart.notes.append(f"{pool}: {stopped} were stopped meanwhile, and stay so")
        if not is_verified:
            note = "unverified: the new processes lived startsecs, but were not seen to subscribe"
            if self._context.config.fleet.name:
                note += "; in a fleet, that needs management_url or reports"
            restart.notes.append(f"{pool}: {note}")

    def _check_for(self, pool: Pool) -> SubscriptionCheck:
        if pool.program.is_worker:
            return ReportCheck(pool)
        config = self._context.config
        is_shared = any(config.is_shared(pool.program, queue) for queue in pool.queues)
        check = SharedQueueCheck if is_shared else ConsumerCountCheck
        return check(config, self._table, self._monitor, pool, self._foreign_consumers)

    def _fail(self, pool: Pool, restart: Restart, summary: str, *errors: str) -> None:
        restart.errors += [*errors, f"{pool}: {summary}"]
        text = "\n".join((summary, *errors))
        self._context.events.emit("restart_failed", str(pool), text, restart.by, logging.ERROR)


async def _failing_members(pool: Pool) -> str:
    """Waits for the members that are starting, and returns the names of those that fail."""
    starting = (m for m in pool.members.values() if m.wanted and m.state != State.RUNNING)
    return abbreviate([start.name for start in await await_starts(starting) if start.error])


def _lock_key(pool: Pool) -> object:
    """Programs on one queue share a lock, because they share its consumer count."""
    return pool.queues if pool.program.overlap and pool.queues else pool.program.name


class BackgroundRestarter:
    """Runs the restarts that no client asked for, and waits a minute after one has failed."""

    def __init__(self, context: Context, table: Table, restarter: Restarter) -> None:
        self._context = context
        self._table = table
        self._restarter = restarter
        self._in_progress: set[Child] = set()

    def can_replace(self, member: Process) -> bool:
        return member.is_live and member.is_proven and member.child not in self._in_progress

    def replace(self, members: Iterable[Process], by: str) -> None:
        by_pool: dict[Pool, dict[Child, Process]] = defaultdict(dict)
        for member in members:
            if member.child:
                self._in_progress.add(member.child)
                by_pool[self._table.processes[member]][member.child] = member
        for group in by_pool.values():
            self._context.run_in_background(self._run(group, by))

    async def _run(self, members: dict[Child, Process], by: str) -> None:
        restart = Restart(by, is_needed=lambda m: m.child in members, loads_new_code=False)
        try:
            await self._restarter.run((m for m in members.values() if m.is_live), restart)
            if restart.errors:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        finally:
            self._in_progress.difference_update(members)
