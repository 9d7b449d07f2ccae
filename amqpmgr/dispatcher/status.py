"""Describes the processes and queues, and says in words what is wrong."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from amqpmgr.config.program import Program
from amqpmgr.config.queue import TUBE_FIGURES
from amqpmgr.control.protocol import printable
from amqpmgr.dispatcher.process import Process, State
from amqpmgr.dispatcher.queue_figures import QueueFigures
from amqpmgr.dispatcher.queue_watcher import Watchers
from amqpmgr.dispatcher.table import Table


def health(process: Process) -> tuple[str, str | None]:
    uptime = process.child.uptime if process.child else 0
    is_down = process.state in (State.FATAL, State.EXITED) and process.streak.crashes
    if process.wanted and (is_down or process.streak.is_loop(uptime)):
        return "crashing", str(process.ending)
    if process.is_live and process.stat("subscribed") is False and process.stat("trouble"):
        return "disconnected", printable(str(process.stat("trouble")))
    if process.is_live and process.stat("held"):
        return "held", printable(str(process.stat("held")))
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
    table: Table, watchers: Watchers, processes: Sequence[Process], troubles: Iterable[str]
) -> dict[str, Any]:
    config = table.config
    is_everything = len(processes) == len(table.processes)
    holders = (*processes, *(table.all_pools() if is_everything else ()))
    figures = QueueFigures(table, watchers, ((x.program, x.queues) for x in holders))
    if is_everything:
        figures.add_defined()
    # Described first: they may change while the broker is being asked.
    described = [describe(process, table) for process in processes]
    problems = list(_process_problems(processes))
    named = {process.program.name for process in processes}
    problems[:0] = (f"{trouble}\n  try: amqpmgr check" for trouble in await figures.refresh())
    problems += (f"{trouble}\n  try: amqpmgr check" for trouble in troubles)
    return {
        "node": config.common.node,
        "pid": os.getpid(),
        "problems": [config.redact(problem) for problem in problems],
        "warnings": list(figures.warnings()),
        "processes": described,
        "queues": figures.described(),
        "programs": [
            _program(program, table, watchers)
            for program in config.programs.values()
            if is_everything or program.name in named
        ],
    }


async def programs(table: Table, watchers: Watchers) -> list[dict[str, Any]]:
    """The part of `status` that is cheap enough to ask for all day."""
    config, pools = table.config, table.all_pools()
    figures = QueueFigures(table, watchers, ((pool.program, pool.queues) for pool in pools))
    await figures.refresh(with_side_queues=False)
    return [_program(program, table, watchers) for program in config.programs.values()]


def _program(program: Program, table: Table, watchers: Watchers) -> dict[str, Any]:
    pools = table.pools[program.name]
    members = [member for pool in pools for member in pool.members.values()]
    queues = list(dict.fromkeys(queue for pool in pools for queue in pool.queues))
    depths = [depth for depth in map(watchers.of(program.broker).depth, queues) if depth]
    tube_figures = TUBE_FIGURES if program.broker == "beanstalk" else ()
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
        **{k: sum(getattr(depth, k) for depth in depths) if depths else None for k in tube_figures},
        **table.tally.of(program.name),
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
        if condition in ("disconnected", "held"):
            reason = health(first)[1]
            yield f"{program}: {share} {condition}, {reason}\n  try: amqpmgr logs {target}"
        elif first.ending:
            advice = "amqpmgr check" if first.ending.error else f"amqpmgr logs {target}"
            if first.state in (State.FATAL, State.EXITED):
                advice += f", then amqpmgr start {target}"
            yield f"{program}: {share} failing, {first.ending.explained()}\n  try: {advice}"
