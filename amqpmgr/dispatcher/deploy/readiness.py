"""Waits for new processes to show that they work."""

import asyncio
from collections.abc import Iterable

from amqpmgr.control.protocol import State, printable
from amqpmgr.dispatcher.supervisor.process import Process

Outcomes = asyncio.Future[list[tuple[str, str]]]  # each name, with what went wrong


def start_outcome(process: Process) -> str | None:
    """For `Process.until`: empty for a good start, and otherwise what went wrong."""
    if not process.wanted:
        return ""
    if process.exit_info and not process.child:
        is_failure = process.failures.crashes or process.state == State.FATAL
        return process.exit_info.explained() if is_failure else ""
    if process.stat("refused"):  # unlike an outage, that will not pass by itself
        return printable(str(process.stat("trouble")))
    if process.state != State.RUNNING:
        return None
    if process.has_reported_ready and process.program.ready != "alive":
        return ""
    # A worker always reports once its import is done, and that may fail after any time.
    is_loading = process.program.is_worker and not process.report and not process.program.ready
    return "" if process.is_proven and not is_loading else None


def with_last_lines(process: Process, text: str) -> str:
    lines = process.child.last_lines if process.child else []
    return "\n".join((text, *(f"  | {line}" for line in lines)))


def await_starts(processes: Iterable[Process]) -> Outcomes:
    """Call it right after starting them. Gives the name and outcome of each."""
    outcomes = {process: process.until(start_outcome) for process in processes}
    return asyncio.create_task(_within_time(outcomes))


async def _within_time(outcomes: dict[Process, "asyncio.Future[str]"]) -> list[tuple[str, str]]:
    """One task for all of them: with a thousand, a task each costs more than the processes do."""
    for process, outcome in outcomes.items():
        limit = process.program.min_uptime + process.program.ready_timeout
        while not outcome.done():
            # Its time runs only once it has a child, which may be after a slow stop.
            uptime = process.child.uptime if process.child and process.is_live else 0
            if uptime >= limit:
                text = f"it did not report ready in {limit:g} s"
                outcome.set_result(with_last_lines(process, text))
            else:
                await asyncio.wait([outcome], timeout=limit - uptime)
    return [(process.name, outcome.result()) for process, outcome in outcomes.items()]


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
