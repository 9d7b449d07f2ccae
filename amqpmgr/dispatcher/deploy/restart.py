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
from amqpmgr.dispatcher.deploy.readiness import await_starts, failures, some_of
from amqpmgr.dispatcher.deploy.subscription import ConsumerCount
from amqpmgr.dispatcher.monitor.queue_monitor import QueueMonitor
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table, has_stopped

_BATCHES = 4


@dataclass
class Restart:
    """One request, and what came of it."""

    by: str
    progress: Callable[[str], None] = lambda text: None
    batch_size: int | None = None
    # Asked when a process's turn comes, since an earlier restart may have done the work.
    is_needed: Callable[[Process], bool] = lambda member: True
    loads_new_code: bool = True  # otherwise, with `preload`, what was loaded is used again
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    draining: list[Process] = field(default_factory=list)


class Restarter:
    def __init__(self, context: Context, table: Table, monitor: QueueMonitor) -> None:
        self._context = context
        self._table = table
        self._monitor = monitor
        self._foreign_consumers: dict[str, int] = {}
        self._turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def is_rolling(self, pool: Pool) -> bool:
        return bool((turn := self._turns.get(_turn(pool))) and turn.locked())

    def run(self, members: Iterable[Process], restart: Restart) -> Awaitable[None]:
        """Those that are not live just start, at once. The result is in `restart`."""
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
        self,
        by_pool: dict[Pool, list[int]],
        starts: Awaitable[list[tuple[str, str]]],
        restart: Restart,
    ) -> None:
        await asyncio.gather(*(self._roll(*item, restart) for item in by_pool.items()))
        restart.errors += failures("start", await starts)
        # Outside the pool's turn, so that one slow drain holds up no other restart.
        await asyncio.gather(*(process.until(has_stopped) for process in restart.draining))

    async def _roll(self, pool: Pool, lineages: list[int], restart: Restart) -> None:
        program = pool.program
        watcher = self._monitor.watchers.of(program.broker)
        size = restart.batch_size or (ceil(len(lineages) / _BATCHES) if program.overlap else 1)
        async with self._turns.setdefault(_turn(pool), asyncio.Lock()):
            if not program.overlap and not await self._is_whole(pool, restart):
                return
            is_verified, replaced = True, 0
            for done in range(0, len(lineages), size):
                count = ConsumerCount(self._table, watcher, pool.queues, self._foreign_consumers)
                batch = RestartBatch(
                    self._context, self._table, pool, count, self._monitor, restart.by
                )
                await batch.run(lineages[done : done + size], restart.is_needed)
                restart.draining += batch.draining
                is_verified &= batch.is_verified
                if errors := failures("restart", batch.outcomes):
                    self._fail(pool, errors, replaced, len(lineages), restart)
                    return
                if names := [name for name, _ in batch.outcomes]:
                    replaced += len(names)
                    restart.progress(
                        f"{pool}: {replaced}/{len(lineages)} replaced ({some_of(names)})"
                    )
        members = map(self._table.member, lineages)
        if stopped := sum(not member or not member.wanted for member in members):
            restart.notes.append(f"{pool}: {stopped} were stopped meanwhile, and stay so")
        if not is_verified:
            is_in_fleet = bool(self._context.config.fleet.name)
            restart.notes.append(
                f"{pool}: unverified: the new processes lived startsecs, but were not seen to "
                "subscribe" + "; in a fleet, that needs management_url or reports" * is_in_fleet
            )

    async def _is_whole(self, pool: Pool, restart: Restart) -> bool:
        """Without overlap, each try at code that cannot start would cost one more process."""
        members = (m for m in pool.members.values() if m.wanted and m.state != State.RUNNING)
        if failing := [name for name, outcome in await await_starts(members) if outcome]:
            text = (
                f"{some_of(failing)} cannot start, so no other is stopped; mend or stop that first"
            )
            restart.errors.append(f"{pool}: {text}")
            self._context.events.emit("restart_failed", str(pool), text, restart.by, logging.ERROR)
        return not failing

    def _fail(self, pool: Pool, errors: list[str], done: int, total: int, restart: Restart) -> None:
        serving = sum(member.is_live for member in pool.members.values())
        summary = f"the restart stopped after {done} of {total}; {serving} go on serving"
        restart.errors += [*errors, f"{pool}: {summary}"]
        text = "\n".join((summary, *errors))
        self._context.events.emit("restart_failed", str(pool), text, restart.by, logging.ERROR)


def _turn(pool: Pool) -> object:
    """Programs on one queue share a turn, because they share its consumer count."""
    return (pool.program.overlap and pool.queues) or pool.program.name


_PAUSE_AFTER_FAILURE = 60.0


class BackgroundRestarter:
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
