"""Describes the processes, programs and queues."""

import os
from collections.abc import Iterable
from typing import Any

from amqpmgr.config.program import Program
from amqpmgr.config.queue import TUBE_FIGURES
from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.status import complaints
from amqpmgr.dispatcher.status.complaints import Complaint
from amqpmgr.dispatcher.supervisor.health import health
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.selection import Selection
from amqpmgr.dispatcher.supervisor.table import Table
from amqpmgr.dispatcher.watch.queue_figures import QueueFigures
from amqpmgr.dispatcher.watch.rounds import Rounds
from amqpmgr.dispatcher.watch.watched import traffic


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
        "subscribed": not process.liveness.lost_since if process.liveness.was_subscribed else None,
        "last_exit": process.last_exit
        and dict(zip(("time", "status"), process.last_exit, strict=True)),
        "report": process.report.event if process.report else None,
        "stats": process.report.stats if process.report else None,
    }


async def status(
    table: Table,
    rounds: Rounds,
    selection: Selection,
    own_problems: Iterable[Complaint],
    own_warnings: Iterable[Complaint],
) -> dict[str, Any]:
    """The last two are about the dispatcher itself."""
    config, (processes, empty_pools, is_everything) = table.config, selection
    served = [(process.program, process.queues) for process in processes]
    served += ((pool.program, pool.queues) for pool in empty_pools)
    named = set(config.programs) if is_everything else {program.name for program, _ in served}
    figures = QueueFigures(table, rounds.lookout, served)
    if is_everything:
        figures.add_defined()
    # Described first: they may come and go while the broker is being asked.
    described = [describe(process, table) for process in processes]
    await figures.refresh()
    problems = list(complaints.problems(table, rounds, processes, None if is_everything else named))
    problems += own_problems
    warnings = [*complaints.warnings(rounds, named), *complaints.queue_warnings(rounds, figures)]
    reports = ((process["program"], process["stats"] or {}) for process in described)
    warnings += map(Complaint, complaints.worker_warnings(reports))
    warnings += own_warnings
    return {
        "node": config.common.node,
        "pid": os.getpid(),
        "problems": [config.redact(problem.text) for problem in problems],
        "warnings": [config.redact(warning.text) for warning in warnings],
        "subjects": {
            config.redact(text): {"kind": kind, "name": name}
            for text, kind, name in (*problems, *warnings)
            if kind
        },
        "alerts": rounds.alerts.firing,
        "processes": described,
        "queues": figures.described(),
        "programs": [
            describe_program(program, table, rounds)
            for program in config.programs.values()
            if program.name in named
        ],
    }


def describe_program(program: Program, table: Table, rounds: Rounds) -> dict[str, Any]:
    lookout = rounds.lookout
    pools = table.pools[program.name]
    members = [member for pool in pools for member in pool.members.values()]
    queues = list(dict.fromkeys(queue for pool in pools for queue in pool.queues))
    depths = [depth for depth in map(lookout.watchers.of(program.broker).depth, queues) if depth]
    tube_figures = TUBE_FIGURES if program.broker == "beanstalk" else ()
    ready = sum(depth.ready for depth in depths) if depths else None
    return {
        "name": program.name,
        "group": program.program_group,
        "prefix": program.prefix,
        "autostart": program.autostart,
        "queues": queues,
        "pools": len(pools),
        "size": len(members),
        "running": sum(member.state == State.RUNNING for member in members),
        "scaling": _scaling(program, pools, rounds),
        "ready": ready,
        **traffic([lookout.queues[q] for q in queues if q in lookout.queues], ready)._asdict(),
        "consumers": sum(depth.consumers for depth in depths) if depths else None,
        **{k: sum(getattr(depth, k) for depth in depths) if depths else None for k in tube_figures},
        **table.counters.of(program.name),
    }


def _scaling(program: Program, pools: list[Pool], rounds: Rounds) -> dict[str, Any] | None:
    obstacles = filter(None, map(rounds.autoscaler.obstacle, pools))
    return program.bounds and {
        "minprocs": program.minprocs,
        "maxprocs": program.maxprocs,
        "pinned": any(pool.is_pinned for pool in pools),
        "obstacle": next(obstacles, None),
    }
