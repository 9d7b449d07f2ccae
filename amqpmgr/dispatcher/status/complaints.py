"""Says in words what is wrong, each time with the command to try next."""

import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from amqpmgr.dispatcher.health import health
from amqpmgr.dispatcher.process import Process, State
from amqpmgr.dispatcher.table import Table
from amqpmgr.dispatcher.watch.rounds import Rounds

TRY_CHECK = "\n  try: amqpmgr check"


def problems(
    table: Table, rounds: Rounds, processes: Sequence[Process], named: set[str] | None
) -> Iterator[str]:
    config = table.config
    on_broker = {name: p.broker for name, p in config.programs.items() if config.is_on_broker(p)}
    brokers = config.brokers if named is None else {on_broker.get(name) for name in named}
    explained: set[Process] = set()
    for broker, outage in rounds.lookout.outages.items():
        if (summary := outage.summary) and broker in brokers:
            waiting = [p for p in processes if on_broker.get(p.program.name) == broker]
            waiting = [process for process in waiting if _mends_with_broker(process)]
            explained.update(waiting)
            count = f"; processes waiting for it: {len(waiting)}" if waiting else ""
            yield summary + count + TRY_CHECK
    yield from rounds.conditions.alarms()
    yield from _process_problems(processes, explained)
    for doubt in rounds.conditions.doubts(time.monotonic()):
        if named is None or doubt.programs & named:
            target = " ".join(map(shlex.quote, sorted(doubt.programs)))
            yield f"{doubt.text}\n  try: amqpmgr restart {target}; with management_url it can tell"


def _mends_with_broker(process: Process) -> bool:
    is_for_good = process.state in (State.FATAL, State.EXITED)
    cannot_run = process.ending and process.ending.error
    return health(process)[0] != "ok" and not is_for_good and not cannot_run


def warnings(rounds: Rounds, named: set[str]) -> Iterator[str]:
    for backlog in rounds.conditions.still_backlogs(time.monotonic()):
        if programs := sorted(backlog.programs & named):
            yield f"{backlog.text}\n  try: amqpmgr logs {shlex.quote(programs[0])}"
    yield from rounds.alerts.troubles
    if (trouble := rounds.lookout.surveyor.trouble) and not rounds.lookout.watchers.amqp.trouble:
        yield trouble


def _process_problems(processes: Sequence[Process], explained: set[Process]) -> Iterator[str]:
    totals = Counter(process.program.name for process in processes if process.wanted)
    ailing: dict[tuple[str, str], list[Process]] = defaultdict(list)
    for process in processes:
        if (condition := health(process)[0]) != "ok" and process not in explained:
            ailing[process.program.name, condition].append(process)
    for (program, condition), group in ailing.items():
        first, share = group[0], f"{len(group)} of {totals[program]}"
        target = shlex.quote(program)
        if condition != "crashing":
            reason = health(first)[1]
            yield f"{program}: {share} {condition}, {reason}\n  try: amqpmgr logs {target}"
        elif first.ending:
            advice = "amqpmgr check" if first.ending.error else f"amqpmgr logs {target}"
            if first.state in (State.FATAL, State.EXITED):
                advice += f", then amqpmgr start {target}"
            yield f"{program}: {share} failing, {first.ending.explained()}\n  try: {advice}"
