"""The one writer of process_manager.ini, which also reads people's edits to it."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress

from amqpmgr.config.ini import LineError
from amqpmgr.handlers.format import ProcessRow, line_of, parse, render
from amqpmgr.handlers.merge import Edit, Revisions
from amqpmgr.handlers.shared_file import SETTLING_TIME, SharedFile
from amqpmgr.util import files
from amqpmgr.util.errors import cause

_POLL_INTERVAL = 0.5
_DEBOUNCE = 0.05  # changes this close together become one write
_DEBOUNCE_PER_ROW = 0.0001  # a longer file takes longer to write
_MAX_WRITE_DELAY = 0.35  # how long a write may wait for somebody who is saving

log = logging.getLogger(__name__)


class ProcessFile:
    def __init__(
        self,
        path: str,
        copy_path: str,
        apply_edit: Callable[[Edit], list[int]],
        on_rejected: Callable[[str], None],
    ) -> None:
        """`apply_edit` does all of an edit, or raises LineError and does none of it. It returns
        the lineage of the process that it started for each added line.

        `copy_path` keeps what was last written, so that the next run can tell it from an edit.
        """
        self._path = path
        self._copy_path = copy_path
        self._apply_edit = apply_edit
        self._on_rejected = on_rejected
        self._rows: dict[int, ProcessRow] = {}
        self._stale_since: float | None = None
        self._loop = asyncio.get_running_loop()
        self._file = SharedFile(path)
        self._revisions = Revisions(self._recover())
        self.error_text: str | None = None
        self._write()
        self._timer = self._loop.call_later(_POLL_INTERVAL, self._poll)

    def change(self, serial: int, row: ProcessRow | None) -> None:
        if row:
            self._rows[serial] = row
        else:
            self._rows.pop(serial, None)
        if self._stale_since is None:
            self._stale_since = time.monotonic()
            delay = max(len(self._rows) * _DEBOUNCE_PER_ROW, _DEBOUNCE)
            self._poll_in(min(delay, _MAX_WRITE_DELAY))

    def close(self) -> None:
        self._timer.cancel()
        with suppress(OSError):
            self._write()
            for content in self._file.unread():
                self._reject(content, LineError(0, "the daemon is exiting"))
        self._file.close()

    def _recover(self) -> int:
        """Rejects an edit that was saved while no dispatcher ran, and returns the last revision."""
        written = b""
        with suppress(FileNotFoundError), open(self._copy_path, "rb") as copy:
            written = copy.read()
        if self._file.found not in (written, b""):
            self._reject(self._file.found, LineError(0, "it was saved while no daemon ran"))
        # Numbering continues, so that an editor left open is never matched with a later revision.
        revisions = [0]
        for content in (written, self._file.found):
            with suppress(LineError):
                revisions.append(parse(content.partition(b"\n")[0]).revision or 0)
        return max(revisions)

    def _poll_in(self, delay: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._poll)

    def _poll(self) -> None:
        self._poll_in(_POLL_INTERVAL)
        try:
            for content in self._file.edits():
                self._stale_since = float("-inf")
                self._handle_edit(content)
            if self._stale_since is None:
                if not self._file.is_quiet:
                    self._poll_in(SETTLING_TIME)
                return
            can_wait = time.monotonic() - self._stale_since < _MAX_WRITE_DELAY
            if self._file.is_being_edited and can_wait:
                self._poll_in(_DEBOUNCE)
                return
            self._write()
        except OSError as error:
            if not self.error_text:
                log.error("cannot write %s: %s", self._path, cause(error))
            self.error_text = f"cannot write {self._path}: {cause(error)}"

    def _handle_edit(self, content: bytes) -> None:
        if not content:
            log.warning("%s was deleted, emptied or made unreadable; nothing stops", self._path)
            return
        try:
            edit = self._revisions.merge(parse(content))
            lineages = self._apply_edit(edit)
        except LineError as error:
            self._reject(content, error)
        else:
            self._revisions.note_applied(edit, lineages)
            if not edit.added and not edit.removed:
                log.info(
                    "%s was saved with nothing new since revision %d", self._path, edit.revision
                )

    def _reject(self, content: bytes, error: LineError) -> None:
        place = f"{self._path}:{error.line}" if error.line else self._path
        self._on_rejected(f"{place}: {error}; the edit changed nothing, and is kept as .rejected")
        files.replace(f"{self._path}.rejected", content, 0o644)

    def _write(self) -> None:
        parent = os.getpid()
        rows = sorted(self._rows.values(), key=lambda row: (row.program, row.slot))
        lines = {line_of(row, parent): row.lineage for row in rows if row.pid}
        content = render(self._revisions.current + 1, rows, parent)
        self._file.replace(content)
        self._revisions.add(lines)
        self._stale_since = self.error_text = None
        with suppress(OSError):  # without the copy, the next run only keeps a needless .rejected
            files.replace(self._copy_path, content)
