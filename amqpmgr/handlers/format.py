"""Renders and parses process_manager.ini."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from amqpmgr.config.ini import LineError, strip_comment, text_lines, unquote

_HEADER = "; revision {}. Delete a line to stop that consumer; copy a line to start another.\n"
_REVISION = re.compile(r"[;#]\s*revision\s+(\d{1,18})\b", re.I)
# PHP's parse_ini_file gives any other character a meaning, unless it is in quotes.
_PLAIN = re.compile(r"[\w.,+@:/-]+", re.ASCII)
_MARKED_KEY = re.compile(r"\W+\d+_\d+\s*")


class ProcessRow(NamedTuple):
    """One process, as the dispatcher describes it to the writer of the file."""

    program: str
    slot: int  # the process's index in its program
    lineage: int  # an id that passes from a process to its replacement
    queue: str  # as `queue_label` writes it
    pid: int | None  # only while it is live
    note: str  # its state if it has no pid, as in "mail:0 is stopped"


class ProcessLine(NamedTuple):
    key: str
    queue: str
    program: str


class Contents(NamedTuple):
    revision: int | None
    lines: list[tuple[int, ProcessLine]]  # each with its line number


def queue_label(queues: Iterable[str]) -> str:
    return "+".join(queues) or "-"


def line_of(row: ProcessRow, parent: int) -> ProcessLine:
    return ProcessLine(f"{row.pid}_{parent}", row.queue, row.program)


def render(revision: int, rows: Iterable[ProcessRow], parent: int) -> bytes:
    text = [_HEADER.format(revision)]
    for row in rows:
        value = f"{row.queue},{row.program}"
        if not row.pid:
            text.append(f"; {row.note} ({value})\n")
        elif _PLAIN.fullmatch(value):
            text.append(f"{row.pid}_{parent} = {value}\n")
        else:
            escaped = re.sub(r'["\\$]', r"\\\g<0>", value)
            text.append(f'{row.pid}_{parent} = "{escaped}"\n')
    return "".join(text).encode()


def parse(content: bytes) -> Contents:
    """Raises LineError for the first line that cannot be understood."""
    revision, lines = None, []
    for number, text in enumerate(map(str.strip, text_lines(content)), 1):
        if header := _REVISION.match(text):
            if revision not in (None, int(header[1])):
                raise LineError(number, "the file has the headers of two revisions")
            revision = int(header[1])
        elif text and not text.startswith((";", "#", "//")):
            try:
                lines.append((number, _parse_line(text)))
            except ValueError as error:
                raise LineError(number, str(error)) from None
    return Contents(revision, lines)


def _parse_line(text: str) -> ProcessLine:
    key, _, value = text.partition("=")
    if _MARKED_KEY.fullmatch(key):  # as a changed line, it would start another process
        raise ValueError("that mark starts no comment; to stop the process, put ; before the line")
    given = strip_comment(value)
    parts = [part.strip() for part in unquote(given).split(",")]
    # As in `x == a,b` or `x = "a",b`, where the sign would become part of the queue's name.
    has_stray_sign = unquote(given) == given and given.startswith(("=", '"', "'"))
    if not key or has_stray_sign or len(parts) != 2 or not all(parts):
        raise ValueError("expected anything = QUEUE,PROGRAM")
    return ProcessLine(key.strip(), *parts)
