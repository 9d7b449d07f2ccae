"""Carries out a plan. The first start is one too, from whatever pools were adopted."""

import asyncio
from collections.abc import Awaitable

from amqpmgr.config.model import Config
from amqpmgr.dispatcher.plan import Step, is_outdated, surplus
from amqpmgr.dispatcher.pool import Pool
from amqpmgr.dispatcher.process import Process
from amqpmgr.dispatcher.readiness import await_starts, failures
from amqpmgr.dispatcher.restart import Restart, Restarter
from amqpmgr.dispatcher.table import Table, has_stopped


def require_room(table: Table, steps: list[Step]) -> None:
    table.require_room((step.program, step.queues, step.growth) for step in steps if step.program)


def apply_plan(
    table: Table, restarter: Restarter, config: Config, steps: list[Step], restart: Restart
) -> Awaitable[None]:
    """Changes what is wanted at once. The outcome is in `restart` when the result is done."""
    table.config = config
    leaving = [p for step in steps if step.pool for p in surplus(step.pool, step.size)]
    table.retire(leaving, restart.by)  # first, so that their names are free
    table.remove_pools((step.pool for step in steps if step.pool and not step.program), restart.by)
    added, outdated = [], []
    for step in steps:
        if not step.program:
            continue
        pool = step.pool or table.add_pool(step.program, step.queues, step.numprocs)
        pool.program, pool.queues, pool.numprocs = step.program, step.queues, step.numprocs
        table.note_pool_change(pool)
        outdated += _update_members(table, pool)
        # A pool that the operator has stopped, or has started despite `autostart`, stays so.
        wanted = [member.wanted for member in pool.members.values()]
        new = table.add_members(pool, step.size - len(pool.members))
        if any(wanted) if wanted else step.program.autostart:
            added += new
    table.start(added, restart.by)

    def is_needed(member: Process) -> bool:
        newest = table.newest_launch(table.processes[member], member.index)
        return is_outdated(member, newest.fingerprint)

    restart.is_needed = is_needed
    return _finish(await_starts(added), restarter.run(outdated, restart), leaving, restart)


def _update_members(table: Table, pool: Pool) -> list[Process]:
    """Returns those that need a restart. Until it succeeds, they keep the settings that work."""
    outdated = []
    for member in pool.members.values():
        newest = table.newest_launch(pool, member.index)
        if is_outdated(member, newest.fingerprint):
            outdated.append(member)
            continue
        member.launch = newest
        if member.is_live and member.child:
            table.spawner.retune(member.child, newest)
        table.note_change(member)
    return outdated


async def _finish(
    starts: Awaitable[list[tuple[str, str]]],
    restarts: Awaitable[None],
    leaving: list[Process],
    restart: Restart,
) -> None:
    await restarts
    restart.errors += failures("start", await starts)
    await asyncio.gather(*(process.until(has_stopped) for process in leaving))
