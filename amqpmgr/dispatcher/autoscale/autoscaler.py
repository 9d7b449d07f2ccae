"""Carries out each scaler's wish, as far as the node and the state of the pool allow."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.autoscale.fleet_pools import FleetPools, Part, decide_together
from amqpmgr.dispatcher.autoscale.sampler import PoolSampler
from amqpmgr.dispatcher.autoscale.scaler import ScaleDecision, Scaler
from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.deploy.restart import Restarter
from amqpmgr.dispatcher.fleet.state import FleetState
from amqpmgr.dispatcher.monitor.queue_state import QueueState
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process, health
from amqpmgr.dispatcher.supervisor.table import Table, keeping_order
from amqpmgr.util import procfs
from amqpmgr.util.errors import Error

_BY = "the autoscaler"
_GUESSED_MEMORY = 64 * 2**20
_LONG_MESSAGE = 2.0  # a process that has been on one for longer is not asked to stop
_NEED_LASTS = 10.0  # for sharing, so that a dip does not hand processes back and forth
_REPEAT_AFTER = 60.0


class Demand(NamedTuple):
    least: int
    need: int
    size: int


def fair_shares(room: int, claims: Sequence[Demand]) -> list[int]:
    """Each has its least. Each further process goes to the one that has least of its need."""
    shares = [claim.least for claim in claims]

    def rank(number: int) -> tuple[float, bool, int, int]:
        claim, share = claims[number], shares[number]
        # In a tie, a running process stays where it is.
        return share / claim.need, share >= claim.size, -claim.need, number

    wanting = sorted(rank(n) for n, claim in enumerate(claims) if claim.need > claim.least)
    for _ in range(room - sum(shares)):
        if not wanting:
            break
        number = heapq.heappop(wanting)[-1]
        shares[number] += 1
        if shares[number] < claims[number].need:
            heapq.heappush(wanting, rank(number))
    return shares


@dataclass(eq=False)
class _Scaled:
    pool: Pool
    sampler: PoolSampler
    scaler: Scaler = field(default_factory=Scaler)
    size: int = 0
    need: int = 0
    need_at: float = 0.0
    part: Part | None = None  # unless it is holding still
    obstacle: str | None = None
    told: tuple[str, float] = ("", 0.0)  # the last kind of obstacle in the events, and when


class Autoscaler:
    def __init__(
        self, context: Context, table: Table, restarter: Restarter, fleet: FleetState
    ) -> None:
        self._fleet = fleet
        self._fleet_pools = FleetPools(context, table, fleet)
        self._context = context
        self._table = table
        self._restarter = restarter
        self._scaled: dict[Pool, _Scaled] = {}
        self._leaving: dict[Process, Pool] = {}
        self._memory_left: int | None = None  # in this round

    def obstacle(self, pool: Pool) -> str | None:
        """Why it is not the size that its backlog asks for."""
        return self._scaled[pool].obstacle if pool in self._scaled else None

    def keep_only(self, pools: Mapping[Pool, object]) -> None:
        self._scaled = {
            pool: scaled
            for pool, scaled in self._scaled.items()
            if pool in pools and pool.is_autoscaled
        }

    def adjust(self, now: float, pools: Mapping[Pool, list[QueueState]]) -> None:
        """`pools` are those whose queues have just been looked at."""
        self._leaving = {process: pool for process, pool in self._leaving.items() if process.child}
        self._memory_left = None
        if self._fleet.is_settling:
            return
        self._fleet_pools.look()
        growing = {}
        for pool, queues in pools.items():
            if not pool.is_autoscaled:
                continue
            if not (scaled := self._scaled.get(pool)):
                has_api = bool(self._context.config.amqp.management_url)
                scaled = self._scaled[pool] = _Scaled(
                    pool, PoolSampler(pool, self._table.counters, has_api)
                )
            decision = self._decision(scaled, queues, now)
            if decision.size > scaled.size:
                growing[scaled] = decision
                continue
            if decision.size < scaled.size and pool not in self._leaving.values():
                self._shrink(scaled, decision.size, decision.reason, now)
            self._note_obstacle(scaled, decision.obstacle, now)
            self._offer(scaled, can_grow=True)
        if growing:
            self._grow_all(growing, now)

    def _decision(self, scaled: _Scaled, queues: list[QueueState], now: float) -> ScaleDecision:
        pool = scaled.pool
        size = scaled.size = sum(m.state != State.EXITED for m in pool.members.values())
        scaled.part = None
        if size == 0 and any(queue.is_missing for queue in queues):
            decision = ScaleDecision(1, 1, "its queue does not exist, and a process may declare it")
        elif (hold := self._hold(pool, queues)) is not None:
            scaled.scaler.pause()
            decision = ScaleDecision(size, size, obstacle=hold or None)
        else:
            decision = self._decide(scaled, queues, now)
        if decision.need >= scaled.need or now - scaled.need_at > _NEED_LASTS:
            scaled.need, scaled.need_at = decision.need, now
        return decision

    def _decide(self, scaled: _Scaled, queues: list[QueueState], now: float) -> ScaleDecision:
        config, program = self._context.config, scaled.pool.program
        others = self._fleet_pools.others(scaled.pool)
        shared = [bool(others) and config.is_shared(program, queue.name) for queue in queues]
        # A pool that also has a queue of its own is sized alone, for an even share of the rest.
        weights = [1 / (len(others) + 1) if s and not all(shared) else 1 for s in shared]
        sample = scaled.sampler.read(now, queues, weights)
        least, most = program.bounds or (sample.size, sample.size)
        own = Part(config.common.node, sample.size, least, most, sample.serving, sample.load)
        scaled.part = own
        if not all(shared):
            return scaled.scaler.decide(program, sample)
        if scaled.sampler.counts_own and sample.done is not None:  # the others do as much each
            serving = sum(part.serving for part in (own, *others))
            done = sample.done * serving / own.serving if own.serving else None
            sample = sample._replace(done=done)
        return decide_together(scaled.scaler, program, sample, own, others)

    def _offer(self, scaled: _Scaled, can_grow: bool) -> None:
        part = scaled.part and scaled.part._replace(size=scaled.size)
        if part and not can_grow:
            part = part._replace(least=min(part.least, part.size), most=part.size)
        self._fleet_pools.note(scaled.pool, part)

    def _hold(self, pool: Pool, queues: list[QueueState]) -> str | None:
        """Empty if it needs no saying."""
        members = pool.members.values()
        if any(queue.watcher.error for queue in queues):
            return "the broker is away"
        if not all(member.wanted for member in members):
            return "some of its processes were stopped; `start` them to go on"
        if _any_says(pool, "paused"):
            return "its workers take no messages for now"
        if members and _crashing(pool) * 2 >= len(members):
            return "its processes are crashing"
        is_known = any(q.depth for q in queues) and all(q.depth or q.is_missing for q in queues)
        return None if is_known and not (members and self._restarter.is_rolling(pool)) else ""

    def _grow_all(self, growing: dict[_Scaled, ScaleDecision], now: float) -> None:
        limit = self._context.config.common.max_processes
        shares = self._shares(limit) if limit else {}
        if short := [s for s, decision in growing.items() if shares.get(s, 0) > s.size]:
            self._make_room(short, shares, growing, now)
        leaving = Counter(self._leaving.values())
        for scaled, decision in growing.items():
            pool = scaled.pool
            most = pool.program.maxprocs or 0
            rooms = {
                "some of its processes are crashing": 0 if _crashing(pool) else most,
                "its workers wait under a limit": 0 if _any_says(pool, "limited") else most,
                "maxprocs includes processes that are still finishing": (
                    most - scaled.size - leaving[pool]
                ),
                "memory is short (min_free_memory)": self._memory_room(scaled),
            }
            if limit:
                rooms["the node is at max_processes"] = self._node_room(scaled, shares, limit)
            obstacle, room = min(rooms.items(), key=lambda item: item[1])
            count = min(decision.size - scaled.size, room)
            is_enough = count == decision.size - scaled.size
            try:
                self._grow(scaled, count, decision.reason)
            except Error as error:
                obstacle, is_enough = str(error), False
            self._note_obstacle(scaled, None if is_enough else obstacle, now)
            self._offer(scaled, can_grow=is_enough)

    def _shares(self, limit: int) -> dict[_Scaled, int]:
        others = (pool for pool in self._table.all_pools() if pool not in self._scaled)
        room = limit - sum(member.wanted for pool in others for member in pool.members.values())
        scaled = list(self._scaled.values())
        claims = [Demand(s.pool.program.minprocs or 0, s.need, s.size) for s in scaled]
        return dict(zip(scaled, fair_shares(room, claims), strict=True))

    def _make_room(
        self,
        short: list[_Scaled],
        shares: dict[_Scaled, int],
        growing: dict[_Scaled, ScaleDecision],
        now: float,
    ) -> None:
        wanted = sum(min(shares[s], growing[s].size) - s.size for s in short)
        lacking = wanted - (self._context.config.common.max_processes - self._occupied())
        is_urgent = any(not scaled.size for scaled in short)
        for scaled in sorted(shares, key=lambda s: shares[s] - s.size):
            surplus = min(scaled.size - shares[scaled], lacking)
            # One process more or less is not worth a start.
            is_worth_it = is_urgent or scaled.size > min(shares[scaled] + 1, scaled.need)
            if surplus > 0 and is_worth_it and self._hold(scaled.pool, []) in (None, ""):
                reason = f"{short[0].pool} needs its share of max_processes"
                lacking -= self._shrink(scaled, scaled.size - surplus, reason, now)

    def _node_room(self, scaled: _Scaled, shares: dict[_Scaled, int], limit: int) -> int:
        return min(shares[scaled] - scaled.size, limit - self._occupied() - len(self._leaving))

    def _occupied(self) -> int:
        return sum(m.wanted for pool in self._table.all_pools() for m in pool.members.values())

    def _memory_room(self, scaled: _Scaled) -> int:
        if self._memory_left is None:
            reserve = self._context.config.common.min_free_memory
            self._memory_left = procfs.available_memory() - reserve
        # A queue with no process at all is worse than little memory.
        return max(self._memory_left // _memory_of_one(scaled.pool), 0 if scaled.size else 1)

    def _grow(self, scaled: _Scaled, count: int, reason: str) -> None:
        if count <= 0:
            return
        table, pool = self._table, scaled.pool
        exited = [m for m in pool.members.values() if m.state == State.EXITED][:count]
        table.require_room([(pool.program, pool.queues, count - len(exited))])
        self._memory_left = (self._memory_left or 0) - count * _memory_of_one(pool)
        self._tell(scaled, scaled.size + count, reason)
        table.start(exited, _BY)
        table.add_running(pool, count - len(exited), _BY)

    def _shrink(self, scaled: _Scaled, size: int, reason: str, now: float) -> int:
        """Returns how many go."""
        members = (m for m in scaled.pool.members.values() if m.state != State.EXITED)
        free = (m for m in members if m.liveness.busy_for(now) < _LONG_MESSAGE)
        going = sorted(free, key=keeping_order, reverse=True)[: scaled.size - size]
        if going and not self._restarter.is_rolling(scaled.pool):
            self._tell(scaled, scaled.size - len(going), reason)
            self._leaving |= dict.fromkeys(going, scaled.pool)
            self._table.retire(going, _BY)
            return len(going)
        return 0

    def _tell(self, scaled: _Scaled, size: int, reason: str) -> None:
        self._emit("scaled", scaled.pool, f"{scaled.size} -> {size}: {reason}")
        scaled.size = size

    def _note_obstacle(self, scaled: _Scaled, obstacle: str | None, now: float) -> None:
        scaled.obstacle = obstacle
        if obstacle:
            kind, (told, told_at) = obstacle.partition(":")[0], scaled.told
            if kind != told or now - told_at > _REPEAT_AFTER:
                text = f"stays at {scaled.size}: {obstacle}"
                self._emit("not_scaled", scaled.pool, text)
            scaled.told = kind, now

    def _emit(self, kind: str, pool: Pool, text: str) -> None:
        where = "" if str(pool) == pool.program.name else f"on {','.join(pool.queues)}, "
        self._context.events.emit(kind, pool.program.name, where + text, _BY)


def _any_says(pool: Pool, stat: str) -> bool:
    return any(member.stat(stat) for member in pool.members.values())


def _crashing(pool: Pool) -> int:
    return sum(health(member)[0] == "crashing" for member in pool.members.values())


def _memory_of_one(pool: Pool) -> int:
    pid = next((member.pid for member in pool.members.values() if member.pid), None)
    return (pid and procfs.usage(pid).memory) or _GUESSED_MEMORY
