"""Changes how many processes a pool has."""

from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table


def add_running(table: Table, pool: Pool, count: int, by: str | None) -> list[Process]:
    added = table.add_members(pool, count)
    table.start(added, by)
    return added


def pinned_size(pool: Pool, count: int | None) -> int:
    """For `scale`, where None is `auto`. A pool that only a hand edit made is never revived."""
    if pool.numprocs is None and not any(member.wanted for member in pool.members.values()):
        return 0
    if count is not None:
        return count
    return 0 if pool.numprocs is None else pool.configured_size(pool.program)


def scale(table: Table, pool: Pool, count: int, by: str) -> tuple[list[Process], list[Process]]:
    """Leaves exactly `count` processes, all wanted. Returns those started and those retired."""
    ranked = sorted(pool.members.values(), key=keeping_order)
    kept, surplus = ranked[:count], ranked[count:]
    if count or pool.numprocs is not None:
        table.retire(surplus, by)
    else:
        table.remove_pools([pool], by)
    revived = [member for member in kept if not member.is_live]
    table.start(revived, by)
    return revived + add_running(table, pool, count - len(kept), by), surplus


def keeping_order(process: Process) -> tuple[bool, bool, int]:
    return not process.is_live, not process.liveness.is_holding, process.index
