"""Reads logs as text, for somebody who cannot open their files."""

from collections.abc import Callable, Iterable, Iterator

from amqpmgr.config.sections import Common
from amqpmgr.control.log_labels import label_logs
from amqpmgr.control.protocol import printable
from amqpmgr.control.tail import Tail
from amqpmgr.util.errors import UsageError

MAX_LINES = 2000
MAX_FILES = 100
_MAX_LINE_LENGTH = 4000

Line = dict[str, str]


class LogReader:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._tails: dict[str, Tail] = {}

    def read(self, writers: Iterable[tuple[str, str]], count: int) -> list[Line]:
        """What is new in each file, or the last `count` lines of one that it has not yet read."""
        labels = dict(list(label_logs(writers).items())[:MAX_FILES])
        self._tails = {path: tail for path, tail in self._tails.items() if path in labels}
        share = MAX_LINES // max(len(labels), 1)
        return [
            {"name": name, "line": printable(self._redact(text))}
            for pattern, name in labels.items()
            for text in self._texts(pattern, min(count, share), share)
        ]

    def _texts(self, pattern: str, count: int, share: int) -> Iterator[str]:
        if tail := self._tails.get(pattern):
            lines = tail.new_lines()
            if len(lines) > share * 4:  # a flood: show the present rather than fall behind
                del self._tails[pattern]
                lines = [b"[lines are skipped here, as they come too fast to show]"]
        else:
            tail = self._tails[pattern] = Tail(pattern)
            lines = tail.last_lines(count, whole_only=True)
        for line in lines:
            yield line[:_MAX_LINE_LENGTH].decode(errors="replace").removesuffix("\r")


def own_log(common: Common, which: str) -> list[tuple[str, str]]:
    if which not in ("access", "error"):
        raise UsageError("own must be access or error")
    return [("", common.access_log if which == "access" else common.error_log)]
