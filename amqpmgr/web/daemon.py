"""Calls the dispatcher through its socket, and runs the `amqpmgr` command."""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from amqpmgr.config.locations import socket_path
from amqpmgr.config.model import Config
from amqpmgr.control.protocol import encode, result_of
from amqpmgr.control.web_files import STARTED_BY_VARIABLE
from amqpmgr.util.errors import Error, NoDaemonError

_QUERY_TIMEOUT = 3.0
_MAX_ANSWER_SIZE = 256 * 1024 * 1024

ProgressCallback = Callable[[str], Awaitable[None]]


class DaemonClient:
    def __init__(self, config: Config, node: str | None = None) -> None:
        """With `node`, the local dispatcher relays every command to that node of its fleet."""
        self._config = config
        self.node = node

    async def query(self, command: str, **arguments: object) -> Any:
        """Runs a command that only reads the dispatcher's state, with a short timeout."""
        is_relayed = self.node or command == "nodes" or arguments.get("fleet")
        try:
            async with asyncio.timeout(_QUERY_TIMEOUT * (3 if is_relayed else 1)):
                return await self.call(command, arguments)
        except TimeoutError:
            raise NoDaemonError("the daemon does not answer") from None

    async def call(
        self,
        command: str,
        arguments: Mapping[str, object] | None = None,
        by: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> Any:
        """Runs a command with no timeout. `by` names the requester in the access log."""
        # The arguments come first, so that a client cannot override the other fields.
        request = {**(arguments or {}), "command": command, "for": by, "progress": bool(progress)}
        request |= {"node": self.node} if self.node else {}
        with suppress(OSError, ValueError):
            path = socket_path(self._config.common)
            reader, writer = await asyncio.open_unix_connection(path, limit=_MAX_ANSWER_SIZE)
            with closing(writer):
                writer.write(encode(**request))
                async for line in reader:
                    if "ok" in (answer := json.loads(line)):
                        return result_of(answer)
                    if progress:
                        await progress(answer["progress"])
        raise NoDaemonError("the daemon is not running")

    async def start(self, by: str) -> None:
        """Runs `amqpmgr start` to its end, and raises its message if it fails."""
        if self._config.supervisord and self._config.supervisord.nodaemon:
            raise Error("with nodaemon = true, start it from where it should run: amqpmgr start")
        result = await self.run_command("start", **{STARTED_BY_VARIABLE: by})
        if result.returncode:
            raise Error(re.sub(r"(?m)^error: ", "", result.stderr).strip())

    async def run_command(
        self, *words: str, **environment: str
    ) -> "subprocess.CompletedProcess[str]":
        # asyncio's own subprocess would be killed when the web process ends.
        return await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-P", "-m", "amqpmgr", "-c", self._config.path, *words],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
        )
