"""Masks secrets in logs, also those that a reload has added since the web process started."""

import asyncio
import time
from contextlib import suppress

from amqpmgr.config.loader import load
from amqpmgr.config.model import Config
from amqpmgr.util.errors import Error

_CACHE_SECONDS = 1.0  # so that a client which polls a log does not load the config each time


class Redactor:
    def __init__(self, config: Config) -> None:
        self._initial = self._latest = config
        self._lock = asyncio.Lock()
        self._read_at = float("-inf")

    async def refresh(self) -> None:
        """Loads the config again; call it before opening a log. A broken config is ignored."""
        async with self._lock:
            if time.monotonic() - self._read_at > _CACHE_SECONDS:
                with suppress(Error):  # the daemon would not load it either
                    initial = self._initial
                    self._latest = await asyncio.to_thread(load, initial.path, initial.common.node)
                self._read_at = time.monotonic()

    def redact(self, text: str) -> str:
        return self._initial.redact(self._latest.redact(text))
