"""Changes how many processes a pool has."""

from amqpmgr.dispatcher.pool import Pool
from amqpmgr.dispatcher.process import Process
from amqpmgr.dispatcher.table import Table


def add_running(table: Table, pool: Pool, count: int, by: str | None) -> list[Process]:
    added = table.add_members(pool, count)
    table.start(added, by)
    return added


def pinned_size(pool: Pool, count: int | None) -> int:
    """For `scale`, where None is `auto`. A pool that only a hand edit made is never revived."""
    if pool.numprocs is None and not any(member.wanted for member in pool.members.values()):
        return 0
    return (pool.numprocs or 0) if count is None else count


def scale(table: Table, pool: Pool, count: int, by: str) -> tuple[list[Process], list[Process]]:
    """Leaves exactly `count` processes, all wanted. Returns those started and those retired."""
    ranked = sorted(pool.members.values(), key=_keeping_order)
    kept, surplus = ranked[:count], ranked[count:]
    if count or pool.numprocs is not None:
        table.retire(surplus, by)
    else:
        table.remove_pools([pool], by)
    revived = [member for member in kept if not member.is_live]
    table.start(revived, by)
    return revived + add_running(table, pool, count - len(kept), by), surplus


def _keeping_order(process: Process) -> tuple[bool, bool, int]:
    is_busy = bool(process.report and process.report.event == "busy")
    return not process.is_live, not is_busy, process.index
