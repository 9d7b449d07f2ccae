"""Keeps the history of what happened and who asked for it. Each event is also logged."""

import json
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from amqpmgr.config.kinds import strftime_literal
from amqpmgr.config.launch import LogSpec
from amqpmgr.dispatcher.logs.log_files import Logs

MAX_EVENTS = 1000
_MAX_FILE_SIZE = 1024 * 1024

log = logging.getLogger(__name__)


class Events:
    def __init__(self, path: str, logs: Logs, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._file = logs.get(LogSpec(strftime_literal(path), _MAX_FILE_SIZE, 1))
        self._recent: deque[bytes] = deque(maxlen=MAX_EVENTS)
        self.last_id = 0
        for name in (f"{path}.1", path):
            with suppress(OSError), open(name, "rb") as file:
                for line in deque(file, MAX_EVENTS):
                    with suppress(ValueError, KeyError, TypeError):  # torn by a full disk
                        self.last_id = int(json.loads(line)["id"])
                        self._recent.append(line)

    def emit(
        self, kind: str, subject: str, text: str, by: str | None = None, level: int = logging.INFO
    ) -> None:
        log.log(level, "%s: %s%s", subject, text, f" (by {by})" if by else "")
        self.last_id += 1
        event = {
            "id": self.last_id,
            "time": round(time.time(), 3),
            "level": logging.getLevelName(level),
            "kind": kind,
            "subject": subject,
            "text": self._redact(text)[:2000],
            "by": by,
        }
        line = json.dumps(event).encode() + b"\n"
        self._recent.append(line)
        self._file.write(line)

    def recent(self, limit: int, after: int) -> list[dict[str, Any]]:
        """Returns the last `limit` events whose id is above `after`, oldest first."""
        newest = islice(reversed(self._recent), max(min(limit, self.last_id - after), 0))
        return [json.loads(line) for line in newest][::-1]
