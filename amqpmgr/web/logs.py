"""Reads logs for the console. A request names a target, and only the dispatcher names a file."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from amqpmgr.control.logs import Line, LogReader, own_log
from amqpmgr.util.digests import random_hex
from amqpmgr.util.errors import Error, UsageError
from amqpmgr.web.daemon import DaemonClient
from amqpmgr.web.live import encode_event
from amqpmgr.web.site import Site

_INTERVAL = 0.25
_READS_BETWEEN_LOOKUPS = 8


class LogView:
    def __init__(
        self, site: Site, daemon: DaemonClient, target: str | None, own: str | None, count: int
    ) -> None:
        """Shows the output of `target`, or else amqpmgr's `own` log: "access" or "error"."""
        if bool(target) == bool(own):
            raise UsageError("name a target, or own=access or own=error")
        self._daemon = daemon
        self._count = count
        self._selection = {"own": own} if own else {"targets": [target]}
        self._files = own_log(site.config.common, own) if own else []
        self._redactor = site.redactor
        self._reader = LogReader(site.redactor.redact)
        self._follower_id = random_hex(8)

    async def last_lines(self) -> list[Line]:
        await self._find_files()
        await self._redactor.refresh()
        return await self._read()

    async def events(self, first: list[Line]) -> AsyncGenerator[bytes]:
        yield encode_event(lines=first, is_first=True)
        while True:
            for _ in range(_READS_BETWEEN_LOOKUPS):
                await asyncio.sleep(_INTERVAL)
                try:
                    if lines := await self._read():
                        yield encode_event(lines=lines)
                except Error:  # the page reconnects, and then gets the error
                    return
            with suppress(Error):  # the dispatcher is away, but the files are still there
                await self._find_files()
            yield b":\n\n"  # a comment, so that a proxy keeps a quiet stream open

    async def _find_files(self) -> None:
        if not self._daemon.node and "targets" in self._selection:
            logs = (await self._daemon.query("logs", **self._selection))["logs"]
            self._files = [(log["name"], log["file"]) for log in logs]

    async def _read(self) -> list[Line]:
        if not self._daemon.node:
            return await asyncio.to_thread(self._reader.read, self._files, self._count)
        arguments = {"lines": self._count, "follower": self._follower_id, **self._selection}
        return list((await self._daemon.query("tail", **arguments))["lines"])
