"""Reads this node's logs for a caller, who may be on another machine."""

import time
from collections.abc import Callable

from amqpmgr.control.logs import Line, LogReader
from amqpmgr.dispatcher.service import Service
from amqpmgr.util.threads import in_thread

_READER_LIFETIME = 30.0
_MAX_READERS = 32


class Tails(Service):
    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._readers: dict[str, tuple[LogReader, float]] = {}  # the longest unused first

    async def read(self, writers: list[tuple[str, str]], count: int, follower: str) -> list[Line]:
        """Returns the last lines. A `follower` id that asks again soon gets only the new ones."""
        reader, _ = self._readers.pop(follower, None) or (LogReader(self._redact), 0)
        lines = await in_thread("tail", lambda: reader.read(writers, count))
        if follower:
            self._readers[follower] = reader, time.monotonic()
        return lines

    def repair(self) -> None:
        """Drops the readers of followers that have stopped asking."""
        recent = list(self._readers.items())[-_MAX_READERS:]
        self._readers = {k: v for k, v in recent if time.monotonic() - v[1] < _READER_LIFETIME}
