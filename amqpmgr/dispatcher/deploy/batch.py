"""Replaces a few processes of a pool together: either all of them, or none."""

import asyncio
from collections.abc import Callable
from typing import Any

from amqpmgr.dispatcher.deploy.readiness import (
    StartResult,
    StartResults,
    await_starts,
    with_last_lines,
)
from amqpmgr.dispatcher.deploy.subscription import SubscriptionCheck
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table


class RestartBatch:
    def __init__(self, table: Table, pool: Pool, check: SubscriptionCheck, by: str) -> None:
        self._table = table
        self._program = pool.program
        self._check = check
        self._by = by
        self._should_consume = bool(pool.queues) and pool.program.ready in (None, "consuming")
        self.results: list[StartResult] = []
        self.draining: list[Process] = []  # the old ones, or after a failure the new ones
        self.is_verified = True  # False if only their uptime shows that the new ones work

    async def run(self, lineages: list[int], is_needed: Callable[[Process], bool]) -> None:
        check = self._check
        must_subscribe = self._should_consume and await check.is_required(self._members(lineages))
        old = [member for member in self._members(lineages) if is_needed(member)]
        if not old:
            return
        # Some consumers exit cleanly after every few messages; for any other, an exit is a fault.
        may_exit = any(member.failures.quick and not member.failures.crashes for member in old)
        new = self._start(old)
        starts = await_starts(new)
        has_subscribed = must_subscribe and await self._subscribe_in_time(new, starts)
        # `stop` overrides a restart, so a process that is no longer wanted has not failed.
        errors = {
            process: start.error or _exit_error(process, may_exit)
            for process, start in zip(new, await starts, strict=True)
            if process.wanted
        }
        are_running = not any(errors.values()) and not any(p.exit_info for p in errors)
        if must_subscribe and not has_subscribed and are_running:
            errors = {process: _subscription_error(process) for process in errors}
        self.results = [StartResult(process.name, error) for process, error in errors.items()]
        if self._should_consume and not (has_subscribed and check.is_conclusive):
            self.is_verified = all(process.has_reported_ready for process in errors)
        if self._program.overlap and any(errors.values()):
            self._table.retire(new, self._by)
            self.draining = new
        elif self._program.overlap:
            self.draining = [self._table.promote(process, self._by) for process in errors]

    def _members(self, lineages: list[int]) -> list[Process]:
        members = map(self._table.member, lineages)
        return [member for member in members if member and member.wanted]

    def _start(self, old: list[Process]) -> list[Process]:
        """Starts and returns a candidate for each. Without overlap, it restarts them in place."""
        if not self._program.overlap:
            for member in old:
                member.drain()
            self._table.start(old, self._by)
            return old
        candidates = [self._table.add_candidate(member) for member in old]
        for candidate in candidates:
            candidate.start(self._by)
        return candidates

    async def _subscribe_in_time(self, new: list[Process], starts: StartResults) -> bool:
        """Returns whether all subscribe within `ready_timeout`, or False as soon as one exits."""

        async def subscribe() -> None:
            if not self._program.overlap:
                await asyncio.shield(starts)  # until then, the check could see the old process
            await self._check.wait(new)

        subscribed = asyncio.create_task(subscribe())
        waits: list[asyncio.Future[Any]] = [subscribed, *(p.until(_has_exited) for p in new)]
        try:
            if not any(start.error for start in await starts):
                limit = self._program.ready_timeout
                await asyncio.wait(waits, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            return subscribed.done()
        finally:
            for wait in waits:
                wait.cancel()


def _has_exited(process: Process) -> bool | None:
    return True if process.wanted and process.exit_info else None


def _exit_error(process: Process, may_exit: bool) -> str:
    if process.exit_info and (process.failures.crashes or not may_exit):
        return process.exit_info.explained()
    return ""


def _subscription_error(process: Process) -> str:
    why = process.stat("trouble") or "if it is not meant to, set ready = alive"
    text = f"it was not seen to subscribe to {','.join(process.queues)} ({why})"
    return with_last_lines(process, text)
