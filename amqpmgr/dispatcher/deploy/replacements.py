"""Replaces single processes on the dispatcher's own account, with the care of a restart."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.deploy.restart import Restart, Restarter
from amqpmgr.dispatcher.spawn.child import Child
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table

_PAUSE_AFTER_FAILURE = 60.0


class Replacements:
    def __init__(self, context: Context, table: Table, restarter: Restarter) -> None:
        self._context = context
        self._table = table
        self._restarter = restarter
        self._in_hand: set[Child] = set()

    def may_begin(self, member: Process) -> bool:
        return member.is_live and member.is_proven and member.child not in self._in_hand

    def begin(self, members: Iterable[Process], by: str) -> None:
        by_pool: dict[Pool, dict[Child, Process]] = defaultdict(dict)
        for member in members:
            if member.child:
                self._in_hand.add(member.child)
                by_pool[self._table.processes[member]][member.child] = member
        for group in by_pool.values():
            self._context.run_in_background(self._replace(group, by))

    async def _replace(self, members: dict[Child, Process], by: str) -> None:
        restart = Restart(by, is_needed=lambda m: m.child in members, loads_new_code=False)
        try:
            await self._restarter.run((m for m in members.values() if m.is_live), restart)
            if restart.errors:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        finally:
            self._in_hand.difference_update(members)
