"""One step of a restart: a few processes are replaced together, or not at all."""

import asyncio
from collections.abc import Callable

from amqpmgr.dispatcher.context import Context
from amqpmgr.dispatcher.deploy.readiness import Outcomes, await_starts, with_last_lines
from amqpmgr.dispatcher.deploy.subscription import ConsumerCount, SharedArrival
from amqpmgr.dispatcher.monitor.queue_monitor import QueueMonitor
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table


class RestartBatch:
    def __init__(
        self,
        context: Context,
        table: Table,
        pool: Pool,
        count: ConsumerCount,
        monitor: QueueMonitor,
        by: str,
    ) -> None:
        self._context = context
        self._table = table
        self._pool = pool
        self._program = pool.program
        self._count = count
        config, self._shared = context.config, None
        if not pool.program.is_worker and any(
            config.is_shared(pool.program, q) for q in pool.queues
        ):
            self._shared = SharedArrival(config, count, monitor)
        self._by = by
        self.outcomes: list[tuple[str, str]] = []  # each name, with what went wrong
        self.draining: list[Process] = []
        self.is_verified = True

    async def run(self, lineages: list[int], is_needed: Callable[[Process], bool]) -> None:
        cares = bool(self._pool.queues) and self._program.ready in (None, "consuming")
        must_subscribe = cares and await self._must_subscribe(self._members(lineages))
        old = [member for member in self._members(lineages) if is_needed(member)]
        if not old:
            return
        # Some consumers exit cleanly after every few messages; for any other, an exit is a fault.
        may_exit = any(member.failures.quick and not member.failures.crashes for member in old)
        new = self._start(old)
        starts = await_starts(new)
        is_seen = must_subscribe and await self._watch(new, starts)
        # `stop` overrides a restart, so a process that is no longer wanted has not failed.
        verdicts = {
            process: outcome or _lapse(process, may_exit)
            for process, (_, outcome) in zip(new, await starts, strict=True)
            if process.wanted
        }
        is_fine = not any(verdicts.values()) and not any(process.exit_info for process in verdicts)
        if must_subscribe and not is_seen and is_fine:
            verdicts = {process: _not_subscribed(process) for process in verdicts}
        self.outcomes = [(process.name, verdict) for process, verdict in verdicts.items()]
        is_proved = is_seen and (not self._shared or self._shared.is_proof)
        self.is_verified = is_proved or not cares or all(p.has_reported_ready for p in verdicts)
        if self._program.overlap and any(verdicts.values()):
            self._table.retire(new, self._by)
            self.draining = new
        elif self._program.overlap:
            self.draining = [self._table.promote(process, self._by) for process in verdicts]

    def _members(self, lineages: list[int]) -> list[Process]:
        members = map(self._table.member, lineages)
        return [member for member in members if member and member.wanted]

    async def _must_subscribe(self, old: list[Process]) -> bool:
        """In doubt they must: a needless failure costs a retry, a wrong success the queue."""
        program = self._program
        insists = program.ready == "consuming"
        if program.is_worker:
            # One that was adopted a moment ago has not said yet.
            return insists or any(member.stat("subscribed") is not False for member in old)
        if not self._context.config.is_on_broker(program):
            return False
        queues = {queue for member in old for queue in member.queues}
        counts = await self._count.begin(queues)
        if self._shared and (insists or any(counts)):
            await self._shared.begin(list(self._pool.members.values()))
        return bool(counts) and (insists or any(counts))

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

    async def _watch(self, new: list[Process], starts: Outcomes) -> bool:
        """Whether they subscribed in time. It gives up as soon as one has exited."""
        seen = asyncio.ensure_future(self._subscribed(new, starts))
        waits: list[asyncio.Future[bool]] = [seen, *(p.until(_has_exited) for p in new)]
        try:
            if not any(outcome for _, outcome in await starts):
                limit = self._program.ready_timeout
                await asyncio.wait(waits, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            return seen.done()
        finally:
            for wait in waits:
                wait.cancel()

    async def _subscribed(self, new: list[Process], starts: Outcomes) -> bool:
        if not self._program.overlap:
            await asyncio.shield(starts)  # until then, the old process may be what is seen
        if self._program.is_worker:
            await asyncio.gather(*(process.until(_says_subscribed) for process in new))
        else:
            await (self._shared or self._count).await_arrival(new)
        return True


def _has_exited(process: Process) -> bool | None:
    return True if process.wanted and process.exit_info else None


def _says_subscribed(process: Process) -> bool | None:
    return True if process.stat("subscribed") or not process.wanted else None


def _lapse(process: Process, may_exit: bool) -> str:
    if process.exit_info and (process.failures.crashes or not may_exit):
        return process.exit_info.explained()
    return ""


def _not_subscribed(process: Process) -> str:
    why = process.stat("trouble") or "if it is not meant to, set ready = alive"
    text = f"it was not seen to subscribe to {','.join(process.queues)} ({why})"
    return with_last_lines(process, text)
