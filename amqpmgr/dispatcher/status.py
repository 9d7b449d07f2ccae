"""Describes the processes and queues, and says in words what is wrong."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from amqpmgr.config.program import Program
from amqpmgr.control.protocol import printable
from amqpmgr.dispatcher.process import Process, State
from amqpmgr.dispatcher.queue_watcher import QueueWatcher
from amqpmgr.dispatcher.table import Table

# `status` answers at once, so a slow broker means the figures of the time before.
_FIGURES_TIMEOUT = 0.3


def health(process: Process) -> tuple[str, str | None]:
    uptime = process.child.uptime if process.child else 0
    is_down = process.state in (State.FATAL, State.EXITED) and process.streak.crashes
    if process.wanted and (is_down or process.streak.is_loop(uptime)):
        return "crashing", str(process.ending)
    if process.is_live and process.stat("subscribed") is False and process.stat("trouble"):
        return "disconnected", printable(str(process.stat("trouble")))
    return "ok", None


def describe(process: Process, table: Table) -> dict[str, Any]:
    condition, reason = health(process)
    return {
        "name": process.name,
        "program": process.program.name,
        "queue": ",".join(process.queues) or None,
        "state": process.state.value,
        "health": condition,
        "reason": reason and table.config.redact(reason),
        "pid": process.pid,
        "uptime": round(process.child.uptime, 1) if process.child else None,
        "restarts": process.restarts,
        "last_exit": process.last_exit
        and dict(zip(("time", "status"), process.last_exit, strict=True)),
        "report": process.report.event if process.report else None,
        "stats": process.report.stats if process.report else None,
    }


async def status(
    table: Table, watcher: QueueWatcher, processes: Sequence[Process], troubles: Iterable[str]
) -> dict[str, Any]:
    config = table.config
    is_everything = len(processes) == len(table.processes)
    holders = (*processes, *(table.all_pools() if is_everything else ()))
    names = sorted({queue for holder in holders for queue in holder.queues})
    watched = {
        q for holder in holders if config.is_on_broker(holder.program) for q in holder.queues
    }
    # Described first: they may change while the broker is being asked.
    described = [describe(process, table) for process in processes]
    problems = list(_process_problems(processes))
    named = {process.program.name for process in processes}
    if watched:
        await watcher.refresh(watched, _FIGURES_TIMEOUT)
        if watcher.trouble:
            problems.insert(0, f"{watcher.trouble}\n  try: amqpmgr check")
    problems += (f"{trouble}\n  try: amqpmgr check" for trouble in troubles)
    return {
        "node": config.common.node,
        "pid": os.getpid(),
        "problems": [config.redact(problem) for problem in problems],
        "warnings": [f"there is no queue named {q}" for q in names if watcher.is_missing(q)],
        "processes": described,
        "queues": [_queue(name, watcher) for name in names],
        "programs": [
            _program(program, table, watcher)
            for program in config.programs.values()
            if is_everything or program.name in named
        ],
    }


async def programs(table: Table, watcher: QueueWatcher) -> list[dict[str, Any]]:
    """The part of `status` that is cheap enough to ask for all day."""
    config = table.config
    pools = (pool for pool in table.all_pools() if config.is_on_broker(pool.program))
    if watched := {queue for pool in pools for queue in pool.queues}:
        await watcher.refresh(watched, _FIGURES_TIMEOUT)
    return [_program(program, table, watcher) for program in config.programs.values()]


def _program(program: Program, table: Table, watcher: QueueWatcher) -> dict[str, Any]:
    pools = table.pools[program.name]
    members = [member for pool in pools for member in pool.members.values()]
    queues = list(dict.fromkeys(queue for pool in pools for queue in pool.queues))
    depths = [depth for depth in map(watcher.depth, queues) if depth]
    return {
        "name": program.name,
        "group": program.program_group,
        "prefix": program.prefix,
        "autostart": program.autostart,
        "queues": queues,
        "pools": len(pools),
        "size": len(members),
        "running": sum(member.state == State.RUNNING for member in members),
        "ready": sum(depth.ready for depth in depths) if depths else None,
        "consumers": sum(depth.consumers for depth in depths) if depths else None,
        **table.tally.of(program.name),
    }


def _queue(name: str, watcher: QueueWatcher) -> dict[str, Any]:
    depth = watcher.depth(name)
    return {
        "name": name,
        "ready": depth.ready if depth else None,
        "unacked": None,  # plain AMQP does not tell
        "consumers": depth.consumers if depth else None,
    }


def _process_problems(processes: Sequence[Process]) -> Iterator[str]:
    totals = Counter(process.program.name for process in processes if process.wanted)
    ailing: dict[tuple[str, str], list[Process]] = defaultdict(list)
    for process in processes:
        if (condition := health(process)[0]) != "ok":
            ailing[process.program.name, condition].append(process)
    for (program, condition), group in ailing.items():
        first, share = group[0], f"{len(group)} of {totals[program]}"
        target = shlex.quote(program)
        if condition == "disconnected":
            reason = health(first)[1]
            yield f"{program}: {share} disconnected, {reason}\n  try: amqpmgr logs {target}"
        elif first.ending:
            advice = "amqpmgr check" if first.ending.error else f"amqpmgr logs {target}"
            if first.state in (State.FATAL, State.EXITED):
                advice += f", then amqpmgr start {target}"
            yield f"{program}: {share} failing, {first.ending.explained()}\n  try: {advice}"
