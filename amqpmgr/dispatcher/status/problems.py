"""Says in words what is wrong, each time with the command to try next."""

import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.control_loop import ControlLoop
from amqpmgr.dispatcher.monitor.queue_figures import QueueFigures
from amqpmgr.dispatcher.supervisor.health import health
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.table import Table

TRY_CHECK = "\n  try: amqpmgr check"


class Problem(NamedTuple):
    text: str
    # What it is about, for a page to link to.
    kind: Literal["processes", "backlog", "dead_letters", "fleet"] | None = None
    name: str | None = None  # the program; for dead letters, the queue


def problems(
    table: Table, control_loop: ControlLoop, processes: Sequence[Process], named: set[str] | None
) -> Iterator[Problem]:
    config = table.config
    on_broker = {name: p.broker for name, p in config.programs.items() if config.is_on_broker(p)}
    brokers = config.brokers if named is None else {on_broker.get(name) for name in named}
    explained: set[Process] = set()
    for broker, outage in control_loop.monitor.outages.items():
        if (summary := outage.summary) and broker in brokers:
            waiting = [p for p in processes if on_broker.get(p.program.name) == broker]
            waiting = [process for process in waiting if _mends_with_broker(process)]
            explained.update(waiting)
            count = f"; processes waiting for it: {len(waiting)}" if waiting else ""
            yield Problem(summary + count + TRY_CHECK)
    yield from map(Problem, control_loop.conditions.alarms())
    if "amqp" in brokers:
        yield from map(Problem, control_loop.conditions.upkeep.problems)
        yield from (
            Problem(text + TRY_CHECK) for text in control_loop.monitor.watchers.amqp.failures
        )
    yield from _process_problems(processes, explained)
    for doubt in control_loop.conditions.doubts(time.monotonic()):
        if named is None or doubt.programs & named:
            target = " ".join(map(shlex.quote, sorted(doubt.programs)))
            advice = f"amqpmgr restart {target}; with management_url it can tell"
            yield Problem(f"{doubt.text}\n  try: {advice}")


def _mends_with_broker(process: Process) -> bool:
    is_for_good = process.state in (State.FATAL, State.EXITED)
    cannot_run = process.exit_info and process.exit_info.error
    return health(process)[0] != "ok" and not is_for_good and not cannot_run


def warnings(control_loop: ControlLoop, named: set[str]) -> Iterator[Problem]:
    for backlog in control_loop.conditions.still_backlogs(time.monotonic()):
        if programs := sorted(backlog.programs & named):
            yield Problem(backlog.text + _try("logs", programs[0]), "backlog", programs[0])
    yield from map(Problem, control_loop.alerts.troubles)
    management, conditions = control_loop.monitor.management, control_loop.conditions
    if not control_loop.monitor.watchers.amqp.trouble:
        troubles = management.trouble, conditions.trouble, conditions.upkeep.refusal
        yield from map(Problem, filter(None, troubles))
    yield from map(Problem, management.facts.policy_warnings if management.facts else ())


def worker_warnings(reports: Iterable[tuple[str, Mapping[str, Any]]]) -> list[str]:
    """What workers have found out about the broker. Each report comes with its program."""
    found = {}
    for program, stats in reports:
        if isinstance(limit := stats.get("consumer_timeout"), int | float):
            found[program, "consumer_timeout"] = (
                f"{program}: the broker has taken messages back that were not acknowledged within "
                f"its consumer_timeout of {limit:g} s, and they ran again even if they had "
                "succeeded; raise that setting, or lower qos and set a timeout below it"
            )
        if isinstance(early := stats.get("early"), int | float):
            found[program, "early"] = (
                f"{program}: a delayed message came {early:g} s early, and was delayed again; the "
                "cause is a policy with message-ttl or max-length on amqpmgr.delay.*, or a "
                "publisher whose clock is ahead"
            )
    return list(found.values())


def queue_warnings(control_loop: ControlLoop, figures: QueueFigures) -> Iterator[Problem]:
    yield from map(Problem, control_loop.monitor.watchers.amqp.mismatches)
    for name in figures.missing():
        yield Problem(f"there is no queue named {name}")
    for queue in figures.described():
        if dead := queue.get("dead"):
            name = queue["name"]
            text = f"{name} has {_count(dead, 'dead letter')}{_try('dead list', name)}"
            yield Problem(text, "dead_letters", name)
    for name, count, exchange in figures.strays():
        why = "whose queue was deleted during a delay, or was too full to take them back"
        why = f"that {exchange} could not route" if exchange else why
        yield Problem(f"{name} holds {_count(count, 'message')} {why}{_try('queues peek', name)}")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _try(command: str, target: str) -> str:
    return f"\n  try: amqpmgr {command} {shlex.quote(target)}"


def _process_problems(processes: Sequence[Process], explained: set[Process]) -> Iterator[Problem]:
    totals = Counter(process.program.name for process in processes if process.wanted)
    ailing: dict[tuple[str, str], list[Process]] = defaultdict(list)
    for process in processes:
        if (condition := health(process)[0]) != "ok" and process not in explained:
            ailing[process.program.name, condition].append(process)
    for (program, condition), group in ailing.items():
        first, share = group[0], f"{len(group)} of {totals[program]}"
        target = shlex.quote(program)
        what, advice = f"{condition}, {health(first)[1]}", f"amqpmgr logs {target}"
        if condition == "crashing":
            if not first.exit_info:
                continue
            what = f"failing, {first.exit_info.explained()}"
            advice = "amqpmgr check" if first.exit_info.error else advice
            if first.state in (State.FATAL, State.EXITED):
                advice += f", then amqpmgr start {target}"
        yield Problem(f"{program}: {share} {what}\n  try: {advice}", "processes", program)
