"""Sends what amqpmgr logs to the access log and the error log."""

import logging
from collections.abc import Callable

from amqpmgr.config.launch import LogSpec
from amqpmgr.config.sections import Common
from amqpmgr.dispatcher.logs.log_files import Logs

NOTICE = 25


class OwnLogs(logging.Handler):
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
