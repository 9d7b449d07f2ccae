"""What `check` finds, with the state of each server and of the write queue."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

from amqpmgr.util.errors import Error
from amqpmgr.web.daemon import DaemonClient

_FRESH_FOR = 2.0  # `check` imports every function, so viewers share a run
_OF_STATUS = ("node", "pid", "problems", "warnings", "write_queue")


class HealthChecker:
    def __init__(self, daemon: DaemonClient) -> None:
        self._daemon = daemon
        self._turn = asyncio.Lock()
        self._checked: dict[str, Any] = {}
        self._checked_at = float("-inf")

    async def report(self) -> dict[str, Any]:
        checked = await asyncio.shield(self._check())
        daemon = None
        with suppress(Error):
            status = await self._daemon.query("status")
            daemon = {key: status[key] for key in _OF_STATUS}
        return {**checked, "daemon": daemon}

    async def _check(self) -> dict[str, Any]:
        async with self._turn:
            if time.monotonic() - self._checked_at > _FRESH_FOR:
                result = await self._daemon.run_command("check", "--json")
                found = (
                    json.loads(result.stdout) if result.stdout else {"problems": [result.stderr]}
                )
                # Not `processes`, whose commands and environments are unmasked.
                self._checked = {
                    key: found.get(key, []) for key in ("problems", "warnings", "servers")
                }
                self._checked_at = time.monotonic()
            return self._checked
