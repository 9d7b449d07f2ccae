"""Waits for new processes to show that they work."""

import asyncio
from collections.abc import Iterable
from typing import Any

from amqpmgr.control.protocol import printable
from amqpmgr.dispatcher.process import Process, State


def start_outcome(process: Process) -> str | None:
    """For `Process.until`: empty for a good start, and otherwise what went wrong."""
    if not process.wanted:
        return ""
    if process.ending and not process.child:
        is_failure = process.streak.crashes or process.state == State.FATAL
        return process.ending.explained() if is_failure else ""
    if process.stat("refused"):  # unlike an outage, that will not pass by itself
        return printable(str(process.stat("trouble")))
    if process.state != State.RUNNING:
        return None
    if process.has_reported_ready and process.program.ready != "alive":
        return ""
    # A worker always reports once its import is done, and that may fail after any time.
    is_loading = process.program.function and not process.report and not process.program.ready
    return "" if process.is_proven and not is_loading else None


async def outcome_of(process: Process, outcome: "asyncio.Future[str]", waiting_for: str) -> str:
    """Bounds a wait, counting from when the process has a child."""
    has_child = process.until(lambda p: (p.is_live or not p.wanted) or None)
    either: list[asyncio.Future[Any]] = [outcome, has_child]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    has_child.cancel()
    limit = process.program.proving_time + process.program.ready_timeout
    try:
        return await asyncio.wait_for(outcome, limit)
    except TimeoutError:
        return with_last_lines(process, f"{waiting_for} in {limit:g} s")


def with_last_lines(process: Process, text: str) -> str:
    lines = process.child.last_lines if process.child else []
    return "\n".join((text, *(f"  | {line}" for line in lines)))


def await_starts(processes: Iterable[Process]) -> "asyncio.Future[list[tuple[str, str]]]":
    """Call it right after starting them. Gives the name and outcome of each."""

    async def named(process: Process, outcome: "asyncio.Future[str]") -> tuple[str, str]:
        return process.name, await outcome_of(process, outcome, "it did not report ready")

    return asyncio.gather(*(named(process, process.until(start_outcome)) for process in processes))


def failures(action: str, outcomes: Iterable[tuple[str, str]]) -> list[str]:
    """One message for each distinct cause, since forty copies of one traceback help nobody."""
    by_cause: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for name, outcome in outcomes:
        if outcome:
            key = name.partition(":")[0], outcome.partition("\n")[0]
            by_cause.setdefault(key, (outcome, []))[1].append(name)
    return [f"cannot {action} {some_of(names)}: {text}" for text, names in by_cause.values()]


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 5 else ""
    return ", ".join(names[:4] if more else names) + more
