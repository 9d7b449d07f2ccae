"""One step of a restart: a few processes are replaced together, or not at all."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

from amqpmgr.dispatcher.consumer_count import ConsumerCount
from amqpmgr.dispatcher.pool import Pool
from amqpmgr.dispatcher.process import Process
from amqpmgr.dispatcher.readiness import await_starts, with_last_lines
from amqpmgr.dispatcher.table import Table

_DOUBTFUL_WAIT = 5.0


class Proof(Enum):
    """Whether the new processes have to be seen subscribed."""

    POINTLESS = auto()  # there is no queue, or `ready` asks for something else
    IMPOSSIBLE = auto()  # the old ones were not subscribed, or nobody can say
    WELCOME = auto()  # the queue has consumers, but they may be somebody else's
    REQUIRED = auto()


class Batch:
    def __init__(self, table: Table, pool: Pool, count: ConsumerCount, by: str) -> None:
        self._table = table
        self._pool = pool
        self._program = pool.program
        self._count = count
        self._by = by
        self.outcomes: list[tuple[str, str]] = []  # each name, with what went wrong
        self.draining: list[Process] = []
        self.is_verified = True

    async def run(self, lineages: list[int], is_needed: Callable[[Process], bool]) -> None:
        proof = await self._proof(lineages)
        old = [member for member in self._members(lineages) if is_needed(member)]
        if not old:
            return
        # Some consumers exit cleanly after every few messages; for any other, an exit is a fault.
        may_exit = any(member.ending and not member.streak.crashes for member in old)
        new = self._start(old)
        starts = await_starts(new)
        is_seen = proof is Proof.POINTLESS
        if proof in (Proof.WELCOME, Proof.REQUIRED):
            is_seen = await self._watch(new, starts, proof)
        # `stop` overrides a restart, so a process that is no longer wanted has not failed.
        verdicts = {
            process: outcome or _lapse(process, may_exit)
            for process, (_, outcome) in zip(new, await starts, strict=True)
            if process.wanted
        }
        is_undisturbed = not any(verdicts.values()) and not any(map(_has_ended, new))
        if proof is Proof.REQUIRED and not is_seen and is_undisturbed:
            verdicts = {process: _not_subscribed(process) for process in verdicts}
        self.outcomes = [(process.name, verdict) for process, verdict in verdicts.items()]
        self.is_verified = is_seen or all(process.has_reported_ready for process in verdicts)
        if self._program.overlap and any(verdicts.values()):
            self._table.retire(new, self._by)
            self.draining = new
        elif self._program.overlap:
            self.draining = [self._table.promote(process, self._by) for process in verdicts]

    def _members(self, lineages: list[int]) -> list[Process]:
        members = map(self._table.member, lineages)
        return [member for member in members if member and member.wanted]

    async def _proof(self, lineages: list[int]) -> Proof:
        program = self._program
        if not self._pool.queues or program.ready in ("alive", "report"):
            return Proof.POINTLESS
        insists = program.ready == "consuming"
        if program.function:
            # A worker that was adopted a moment ago has not said yet, so it gets the benefit.
            was = (old.stat("subscribed") is not False for old in self._members(lineages))
            return Proof.REQUIRED if insists or any(was) else Proof.IMPOSSIBLE
        if not self._table.config.is_on_broker(program) or not await self._count.begin():
            return Proof.IMPOSSIBLE
        if insists or self._count.covers_ours:
            return Proof.REQUIRED
        return Proof.WELCOME if self._count.has_any else Proof.IMPOSSIBLE

    def _start(self, old: list[Process]) -> list[Process]:
        if not self._program.overlap:
            for member in old:
                member.drain()
            self._table.start(old, self._by)
            return old
        candidates = [self._table.add_candidate(member) for member in old]
        for candidate in candidates:
            candidate.start(self._by)
        return candidates

    async def _watch(
        self, new: list[Process], starts: "asyncio.Future[list[tuple[str, str]]]", proof: Proof
    ) -> bool:
        """Whether they subscribed in time. It gives up as soon as one has ended."""
        seen = asyncio.ensure_future(self._subscribed(new, starts))
        ended = [process.until(_has_ended) for process in new]
        waits: list[asyncio.Future[bool]] = [seen, *ended]
        try:
            if not any(outcome for _, outcome in await starts):
                limit = self._program.ready_timeout
                limit = limit if proof is Proof.REQUIRED else min(limit, _DOUBTFUL_WAIT)
                await asyncio.wait(waits, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            return seen.done()
        finally:
            for wait in waits:
                wait.cancel()

    async def _subscribed(
        self, new: list[Process], starts: "asyncio.Future[list[tuple[str, str]]]"
    ) -> bool:
        if self._program.overlap and not self._program.function:
            await self._count.await_arrival(set(new))
            return True
        await asyncio.shield(starts)  # until then, the old process may be what is seen
        if self._program.function:
            await asyncio.gather(*(p.until(lambda p: p.stat("subscribed") or None) for p in new))
        else:
            await self._count.await_arrival(set(new))
        return True


def _has_ended(process: Process) -> bool | None:
    return True if not process.wanted or process.ending else None


def _lapse(process: Process, may_exit: bool) -> str:
    if process.ending and (process.streak.crashes or not may_exit):
        return process.ending.explained()
    return ""


def _not_subscribed(process: Process) -> str:
    why = process.stat("trouble") or "if it is not meant to, set ready = alive"
    text = f"it was not seen to subscribe to {','.join(process.queues)} ({why})"
    return with_last_lines(process, text)
