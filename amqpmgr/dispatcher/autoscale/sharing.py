"""Keeps up with the other nodes' parts of each pool, and tells them of ours."""

from collections import defaultdict
from typing import Any

from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.autoscale.split import Part
from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.fleet.state import FleetState
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.table import Table

_TOPIC = "pools"


class Sharing:
    def __init__(self, context: Context, table: Table, fleet: FleetState) -> None:
        self._context = context
        self._table = table
        self._fleet = fleet
        self._others: dict[str, list[Part]] = {}
        self._own: dict[Pool, Part] = {}  # of those that can change their size
        fleet.share(_TOPIC, self._parts)

    def look(self) -> None:
        self._others = defaultdict(list)
        for node, parts in self._fleet.heard(_TOPIC):
            for key, fields in parts.items():
                self._others[key].append(Part.from_json(node, fields))

    def others(self, pool: Pool) -> list[Part]:
        return self._others.get(self._key(pool), []) if self._others else []

    def note(self, pool: Pool, part: Part | None) -> None:
        """None while it can neither grow nor shrink."""
        before = self._own.pop(pool, None)
        if part and self._fleet.is_fleet:
            self._own[pool] = part
        if (before and before[:-1]) != (part and part[:-1]):
            self._fleet.hurry()

    def _parts(self) -> dict[str, Any]:
        pools = [pool for pool in self._table.all_pools() if pool.bounds]
        self._own = {p: self._own[p] for p in pools if p in self._own and p.is_autoscaled}
        return {key: self._part(pool).to_json() for pool in pools if (key := self._key(pool))}

    def _part(self, pool: Pool) -> Part:
        if part := self._own.get(pool):
            size = sum(member.state != State.EXITED for member in pool.members.values())
            return part._replace(size=size)
        size = sum(member.state == State.RUNNING for member in pool.members.values())
        return Part("", size, size, size, size, load=0)

    def _key(self, pool: Pool) -> str:
        shared = [q for q in pool.queues if self._context.config.is_shared(pool.program, q)]
        return " ".join((pool.program.name, *shared)) if shared else ""
