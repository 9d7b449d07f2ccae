"""Reads logs for the console. A request names a target, and only the dispatcher names a file."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from amqpmgr.control.log_labels import label_logs
from amqpmgr.control.protocol import printable
from amqpmgr.control.tail import Tail
from amqpmgr.errors import Error, UsageError
from amqpmgr.web.live import event
from amqpmgr.web.site import Site

MAX_LINES = 2000
MAX_FILES = 100
_MAX_LINE_LENGTH = 4000
_INTERVAL = 0.25
_TICKS_BETWEEN_LOOKUPS = 8

Line = dict[str, str]


class LogReader:
    def __init__(self, site: Site, target: str | None, own: str | None) -> None:
        """Either the output of a target, or amqpmgr's own `access` or `error` log."""
        if bool(target) == bool(own) or own not in (None, "access", "error"):
            raise UsageError("name a target, or own=access or own=error")
        self._site = site
        self._target = target
        self._own = own
        self._labels: dict[str, str] = {}
        self._tails: dict[str, Tail] = {}

    async def last_lines(self, count: int) -> list[Line]:
        await self._look_up()
        lines = await asyncio.to_thread(self._read, max(count, 1))
        return lines if count else []

    async def events(self, first: list[Line]) -> AsyncIterator[bytes]:
        yield event(lines=first, is_first=True)
        while True:
            for _ in range(_TICKS_BETWEEN_LOOKUPS):
                await asyncio.sleep(_INTERVAL)
                if lines := await asyncio.to_thread(self._read, MAX_LINES):
                    yield event(lines=lines)
            with suppress(Error):  # the dispatcher is away, but the files are still there
                await self._look_up()
            yield b":\n\n"  # so that a proxy keeps a quiet stream open

    async def _look_up(self) -> None:
        if self._own:
            common = self._site.config.common
            pairs = [("", common.access_log if self._own == "access" else common.error_log)]
        else:
            logs = (await self._site.daemon.ask("logs", targets=[self._target]))["logs"]
            pairs = [(log["name"], log["file"]) for log in logs]
        self._labels = dict(list(label_logs(pairs).items())[:MAX_FILES])

    def _read(self, count: int) -> list[Line]:
        return list(self._lines(max(count // max(len(self._labels), 1), 1)))[-count:]

    def _lines(self, share: int) -> Iterator[Line]:
        self._tails = {path: tail for path, tail in self._tails.items() if path in self._labels}
        for pattern, name in self._labels.items():
            if tail := self._tails.get(pattern):
                lines = tail.new_lines()
                if len(lines) > share * 4:  # a flood: show the present rather than fall behind
                    del self._tails[pattern]
                    lines = [b"[lines are skipped here, as they come too fast to show]"]
            else:
                tail = self._tails[pattern] = Tail(pattern)
                lines = tail.last_lines(share, whole_only=True)
            for line in lines:
                text = line[:_MAX_LINE_LENGTH].decode(errors="replace").removesuffix("\r")
                yield {"name": name, "line": printable(self._site.config.redact(text))}
