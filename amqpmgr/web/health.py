"""Builds the health report from `amqpmgr check` and the dispatcher's status."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

from amqpmgr.util.errors import Error
from amqpmgr.web.daemon import DaemonClient

_CACHE_SECONDS = 2.0  # `check` imports every handler function, so viewers share one run
_CHECK_KEYS = ("problems", "warnings", "servers")  # not "processes", which has unmasked secrets
_STATUS_KEYS = ("node", "pid", "problems", "warnings", "write_queue")


class HealthChecker:
    def __init__(self, daemon: DaemonClient) -> None:
        self._daemon = daemon
        self._lock = asyncio.Lock()
        self._checked: dict[str, Any] = {}
        self._checked_at = float("-inf")

    async def report(self) -> dict[str, Any]:
        checked = await asyncio.shield(self._check())
        daemon = None
        with suppress(Error):
            status = await self._daemon.query("status")
            daemon = {key: status[key] for key in _STATUS_KEYS}
        return {**checked, "daemon": daemon}

    async def _check(self) -> dict[str, Any]:
        async with self._lock:
            if time.monotonic() - self._checked_at > _CACHE_SECONDS:
                run = await self._daemon.run_command("check", "--json")
                found = json.loads(run.stdout) if run.stdout else {"problems": [run.stderr]}
                self._checked = {key: found.get(key, []) for key in _CHECK_KEYS}
                self._checked_at = time.monotonic()
            return self._checked
