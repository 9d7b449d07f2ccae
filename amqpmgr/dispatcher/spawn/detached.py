"""Logs each process that left a child's session, and so has outlived that child."""

import asyncio
import logging
import os

from amqpmgr.control.protocol import printable
from amqpmgr.util import procfs
from amqpmgr.util.threads import in_thread

_INTERVAL = 1.0  # one search serves all the children that end within it
_LAST_SEARCH_TIMEOUT = 2.0

log = logging.getLogger(__name__)


class DetachedProcesses:
    """Finds such processes by the AMQPMGR_ID that they inherited."""

    def __init__(self) -> None:
        self._ended: dict[str, int] = {}  # the pid of each child, by its AMQPMGR_ID
        self._task: asyncio.Task[None] | None = None

    def look_for(self, secret: str, pid: int) -> None:
        self._ended[secret] = pid
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._search_repeatedly())

    async def finish(self) -> None:
        """Runs any pending search now."""
        if self._task and self._ended:
            self._task.cancel()
            await asyncio.wait([asyncio.create_task(self._search())], timeout=_LAST_SEARCH_TIMEOUT)

    async def _search_repeatedly(self) -> None:
        while self._ended:
            await asyncio.sleep(_INTERVAL)
            await self._search()

    async def _search(self) -> None:
        ended = dict(self._ended)
        # Reading the environment of a process that is stuck in the kernel can block.
        for line in await in_thread("detached", lambda: _describe_survivors(ended)):
            log.warning("%s", printable(line))
        for secret in ended:
            del self._ended[secret]


def _describe_survivors(ended: dict[str, int]) -> list[str]:
    lines = []
    for pid in _outside_our_sessions():
        child = ended.get(procfs.variable(pid, "AMQPMGR_ID") or "")
        if child and (found := procfs.stat(pid)) and found.session != child:
            lines.append(
                f"{procfs.variable(pid, 'AMQPMGR_PROCESS')}: pid {pid} ({procfs.program_name(pid)})"
                f" left the session of pid {child}, and is still running"
            )
    return lines


def _outside_our_sessions() -> list[int]:
    """Skips our children's sessions, to save time. As pid 1 we cannot tell them from orphans."""
    daemon = os.getpid()
    children = set(procfs.children(daemon, daemon)) if daemon != 1 else set()
    sessions = procfs.sessions(procfs.all_pids())
    return [pid for leader in sessions.keys() - children for pid in sessions[leader]]
