"""Joins the process table to the process file: rows go out, and hand edits come in."""

import logging
from collections import Counter

from amqpmgr.config import kinds
from amqpmgr.config.ini import LineError
from amqpmgr.config.program import Program, Queues
from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.logs.own_logs import NOTICE
from amqpmgr.dispatcher.supervisor.pool import Pool
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.scaling import add_running
from amqpmgr.dispatcher.supervisor.table import Table
from amqpmgr.handlers.format import ProcessLine, ProcessRow, queue_label
from amqpmgr.handlers.merge import Edit
from amqpmgr.util.errors import Error, suggest

_BY = "an edit of the process file"


def row_of(process: Process) -> ProcessRow | None:
    if process.is_retired and not process.child:
        return None
    if process.is_live:
        note = ""
    elif process.child:
        note = f"{process.name} is stopping, pid {process.pid}"
    elif process.state in (State.BACKOFF, State.FATAL, State.EXITED):
        note = f"{process.name} is not running: {process.state}"
    else:
        note = f"{process.name} is {process.state}"
    pid = process.pid if process.is_live else None
    label = queue_label(process.queues)
    return ProcessRow(process.program.name, process.index, process.lineage, label, pid, note)


def apply_edit(table: Table, edit: Edit) -> list[int]:
    """Does all of it, or raises LineError and does none of it.

    A removed line is looked up by the lineage that we noted for it, never by the pid in the file.
    """
    destinations = [_destination(table, number, line) for number, line in edit.added]
    additions = Counter(destinations)
    try:
        table.require_room((table.config.programs[p], q, n) for (p, q), n in additions.items())
    except Error as error:
        raise LineError(edit.added[-1][0], str(error)) from None
    members = {member for lineage in edit.removed if (member := table.member(lineage))}
    if members or additions:
        text = f"stop {len(members)}, start {additions.total()}"
        table.events.emit("command", "process file", text, _BY, NOTICE)
    pools = {place: _pool(table, table.config.programs[place[0]], place[1]) for place in additions}
    for pool in {*pools.values(), *(table.processes[member] for member in members)}:
        table.pin(pool)
    table.stop(members, _BY)
    started = {place: add_running(table, pools[place], n, _BY) for place, n in additions.items()}
    return [started[destination].pop().lineage for destination in destinations]


def note_rejected(table: Table, text: str) -> None:
    table.events.emit("command", "process file", text, level=logging.ERROR)


def _destination(table: Table, number: int, line: ProcessLine) -> tuple[str, Queues]:
    programs = table.config.programs
    if not (program := programs.get(line.program)):
        hint = suggest(line.program, programs)
        raise LineError(number, f"there is no program {line.program[:100]!r}{hint}")
    for pool in table.pools[program.name]:
        if queue_label(pool.queues) == line.queue:
            return program.name, pool.queues
    if not program.queues:
        raise LineError(number, f"{program.name} takes no queue; write - for it")
    try:
        return program.name, tuple(map(kinds.checked_queue, line.queue.split("+")))
    except ValueError as error:
        raise LineError(number, str(error)[:200]) from None


def _pool(table: Table, program: Program, queues: Queues) -> Pool:
    for pool in table.pools[program.name]:
        if pool.queues == queues:
            return pool
    text = f"now also runs on {','.join(queues)}, a queue that the config does not give it"
    table.events.emit("command", program.name, text, _BY, NOTICE)
    return table.add_pool(program, queues, None)
