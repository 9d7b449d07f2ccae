"""Describes the processes, programs and queues."""

import os
from collections.abc import Iterable
from typing import Any

from amqpmgr.config.program import Program
from amqpmgr.config.queue import TUBE_FIGURES
from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.control_loop import ControlLoop
from amqpmgr.dispatcher.monitor.queue_figures import QueueFigures
from amqpmgr.dispatcher.monitor.queue_state import traffic
from amqpmgr.dispatcher.status import problems as find
from amqpmgr.dispatcher.status.problems import Problem
from amqpmgr.dispatcher.supervisor.health import health
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.selection import Selection
from amqpmgr.dispatcher.supervisor.table import Table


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
    control_loop: ControlLoop,
    selection: Selection,
    own_problems: Iterable[Problem],
    own_warnings: Iterable[Problem],
) -> dict[str, Any]:
    """The last two are about the dispatcher itself."""
    config, (processes, empty_pools, is_everything) = table.config, selection
    served = [(process.program, process.queues) for process in processes]
    served += ((pool.program, pool.queues) for pool in empty_pools)
    named = set(config.programs) if is_everything else {program.name for program, _ in served}
    figures = QueueFigures(table, control_loop.monitor, served)
    if is_everything:
        figures.add_defined()
    # Described first: they may come and go while the broker is being asked.
    described = [describe(process, table) for process in processes]
    await figures.refresh()
    problems = list(find.problems(table, control_loop, processes, None if is_everything else named))
    problems += own_problems
    warnings = [*find.warnings(control_loop, named), *find.queue_warnings(control_loop, figures)]
    reports = ((process["program"], process["stats"] or {}) for process in described)
    warnings += map(Problem, find.worker_warnings(reports))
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
        "alerts": control_loop.alerts.firing,
        "processes": described,
        "queues": figures.described(),
        "programs": [
            describe_program(program, table, control_loop)
            for program in config.programs.values()
            if program.name in named
        ],
    }


def describe_program(program: Program, table: Table, control_loop: ControlLoop) -> dict[str, Any]:
    monitor = control_loop.monitor
    pools = table.pools[program.name]
    members = [member for pool in pools for member in pool.members.values()]
    queues = list(dict.fromkeys(queue for pool in pools for queue in pool.queues))
    depths = [depth for depth in map(monitor.watchers.of(program.broker).depth, queues) if depth]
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
        "scaling": _scaling(program, pools, control_loop),
        "ready": ready,
        **traffic([monitor.queues[q] for q in queues if q in monitor.queues], ready)._asdict(),
        "consumers": sum(depth.consumers for depth in depths) if depths else None,
        **{k: sum(getattr(depth, k) for depth in depths) if depths else None for k in tube_figures},
        **table.counters.of(program.name),
    }


def _scaling(
    program: Program, pools: list[Pool], control_loop: ControlLoop
) -> dict[str, Any] | None:
    obstacles = filter(None, map(control_loop.autoscaler.obstacle, pools))
    return program.bounds and {
        "minprocs": program.minprocs,
        "maxprocs": program.maxprocs,
        "pinned": any(pool.is_pinned for pool in pools),
        "obstacle": next(obstacles, None),
    }
