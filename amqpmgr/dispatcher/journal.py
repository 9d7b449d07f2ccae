"""A map that survives `kill -9`: what was wanted, and which processes were started for it.

An entry is `[KIND, KEY, VALUE]`, in which a null value deletes the key. The entries of one
iteration of the event loop share a line, with tabs between them, so a command is saved whole or
not at all. There is no fsync, since a crash of the machine ends the processes too.
"""

import asyncio
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from amqpmgr.dispatcher.service import Service
from amqpmgr.util import files, procfs
from amqpmgr.util.errors import Error, cause
from amqpmgr.util.problems import TRY_CHECK, ErrorCode, Problem

FORMAT = 1
_SLACK = 2000  # the file is compacted once it has this many entries beyond twice the live ones

log = logging.getLogger(__name__)


class Saved(NamedTuple):
    is_this_boot: bool
    entries: dict[str, dict[str, Any]]  # by kind, then key


class Journal(Service):
    def __init__(self, path: str) -> None:
        self.path = path
        self._entries: dict[str, bytes] = {}
        self._unsaved: dict[str, bytes] = {}
        self._descriptor: int | None = None
        self._appended = 0
        self.error: str | None = None

    def read(self) -> Saved:
        entries: dict[str, dict[str, Any]] = defaultdict(dict)
        try:
            with open(self.path, "rb") as file:
                *lines, _torn = file.read().split(b"\n")
        except FileNotFoundError:
            lines = []
        if not lines:
            return Saved(False, entries)
        header = self._header(lines[0])
        is_this_boot = header.get("boot") == procfs.boot_id()
        for number, line in enumerate(lines[1:], 2):
            try:
                for kind, key, value in map(json.loads, line.split(b"\t")):
                    entries[kind][key] = value
                    if value is None:
                        del entries[kind][key]
            except (ValueError, TypeError):
                if is_this_boot:  # skipping the line could start a second copy of a live process
                    raise self._damaged(number) from None
                break  # a power cut leaves the end of a file unwritten
        return Saved(is_this_boot, entries)

    def open(self) -> None:
        """Replaces the file with what was put so far, in one step, and appends from then on."""
        header = json.dumps({"format": FORMAT, "boot": procfs.boot_id()}).encode()
        files.replace(self.path, b"\n".join((header, *self._entries.values(), b"")))
        self._unsaved.clear()
        self.close()
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        self._appended = 0
        self.error = None

    def put(self, kind: str, key: object, value: dict[str, Any] | None) -> None:
        name = f"{kind} {key}"
        entry = json.dumps([kind, str(key), value], separators=(",", ":")).encode()
        if self._entries.get(name) == (None if value is None else entry):
            return
        if value is None:
            del self._entries[name]
        else:
            self._entries[name] = entry
        if not self._unsaved:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsaved[name] = entry

    def flush(self) -> None:
        entries, self._unsaved = self._unsaved.values(), {}
        # A failed write may have torn the last line, so only `repair` may write after one.
        if not entries or self._descriptor is None or self.error:
            return
        line = b"\t".join(entries) + b"\n"
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
            self._appended += len(entries)
            if self._appended > len(self._entries) + _SLACK:
                self.open()
        except OSError as error:
            self.error = f"cannot save state in {self.path}: {cause(error)}"
            log.error("%s", self.error)

    def repair(self) -> None:
        """Rewrites the file if it was deleted, or if a write has failed, as on a full disk."""
        if self.error or not os.path.exists(self.path):
            self.open()

    def problems(self) -> Iterator[Problem]:
        if self.error:
            yield Problem(ErrorCode.JOURNAL_FAILING, self.error, advice=TRY_CHECK)

    def close(self) -> None:
        self.flush()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _header(self, line: bytes) -> dict[str, Any]:
        try:
            header: dict[str, Any] = json.loads(line)
            is_newer = header["format"] > FORMAT
        except (ValueError, TypeError, KeyError):
            raise self._damaged(1) from None
        if is_newer:
            raise Error(
                f"{self.path} has format {header['format']}, from a newer amqpmgr; "
                "start that version and run `amqpmgr shutdown` before going back"
            )
        return header

    def _damaged(self, number: int) -> Error:
        return Error(
            f"{self.path}:{number} is damaged, so running consumers cannot be told from others; "
            "stop any that are left, then delete that file"
        )
