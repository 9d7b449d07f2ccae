"""Masks secrets in logs, also those that a reload has added since the web process started."""

import asyncio
import time
from contextlib import suppress

from amqpmgr.config.loader import load
from amqpmgr.config.model import Config
from amqpmgr.util.errors import Error

_FRESH_FOR = 1.0  # a client that polls a log must not have the files read for each request


class Redactor:
    def __init__(self, config: Config) -> None:
        self._first = self._latest = config
        self._turn = asyncio.Lock()
        self._read_at = float("-inf")

    async def refresh(self) -> None:
        """Call it before a log is opened. The daemon would not load a broken config either."""
        async with self._turn:
            if time.monotonic() - self._read_at > _FRESH_FOR:
                with suppress(Error):
                    first = self._first
                    self._latest = await asyncio.to_thread(load, first.path, first.common.node)
                self._read_at = time.monotonic()

    def redact(self, text: str) -> str:
        return self._first.redact(self._latest.redact(text))
