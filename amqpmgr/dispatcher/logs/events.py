"""The dispatcher's own logs, and its history of what happened and who asked for it."""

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
from amqpmgr.config.sections import Common
from amqpmgr.dispatcher.logs.log_files import Logs

NOTICE = 25
MAX_EVENTS = 1000
_MAX_FILE_SIZE = 1024 * 1024

log = logging.getLogger(__name__)


class Events:
    """Keeps the history of events. Each event is also logged."""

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


class OwnLogs(logging.Handler):
    """Sends what amqpmgr logs to the access log and the error log."""

    def __init__(
        self, common: Common, logs: Logs, redact: Callable[[str], str], echo: bool
    ) -> None:
        super().__init__()
        self._common = common
        self._redact = redact
        self._access = logs.get(LogSpec(common.access_log, common.log_maxbytes, common.log_backups))
        self._error = logs.get(LogSpec(common.error_log, common.log_maxbytes, common.log_backups))
        self._echo = logs.get(LogSpec("/dev/stdout", 0, 0)) if echo else None
        logging.addLevelName(NOTICE, "NOTICE")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def install(self) -> None:
        """Raises Error if either log cannot be written."""
        for key, destination in (("access_log", self._access), ("error_log", self._error)):
            with self._common.using(key, destination.spec.pattern):
                destination.probe()
        logging.getLogger("amqpmgr").setLevel("DEBUG" if "DEBUG" in self._common.level else "INFO")
        for name in ("amqpmgr", "asyncio"):  # asyncio logs what a callback raised
            logging.getLogger(name).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelname not in self._common.level:
            return
        # Indent later lines, so that a child's output cannot pass for a log entry.
        text = self._redact(self.format(record)).replace("\n", "\n    ")
        line = f"{text}\n".encode(errors="backslashreplace")
        destination = self._error if record.levelno >= logging.WARNING else self._access
        destination.write(line)
        if self._echo and self._echo is not destination:
            self._echo.write(line)
