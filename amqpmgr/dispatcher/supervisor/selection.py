"""Finds the processes and pools that a command's targets name."""

from typing import NamedTuple

from amqpmgr.config.model import Config
from amqpmgr.config.program import Program, Queues
from amqpmgr.control.targets import Targetable, select
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table


class Selection(NamedTuple):
    processes: list[Process]
    empty_pools: list[Pool]
    is_everything: bool


class _EmptyPool(NamedTuple):
    """Lets a target match a pool with no process, by its group, program or queues."""

    pool: Pool
    program: Program
    queues: Queues
    name: str = ""
    pid: None = None


def choose(config: Config, table: Table, targets: list[str]) -> Selection:
    empty_pools = (_EmptyPool(p, p.program, p.queues) for p in table.all_pools() if not p.members)
    candidates: list[Targetable] = [*table.listed(), *empty_pools]
    chosen = select(targets, candidates, config.programs.values())
    return Selection(
        [found for found in chosen if isinstance(found, Process)],
        [found.pool for found in chosen if isinstance(found, _EmptyPool)],
        len(chosen) == len(candidates),
    )
