"""Routes each report to the `Process` whose child sent it, and drops everything else."""

import hmac
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from amqpmgr.comm.report import Report, sender_name, signature, split_word

_MAX_WARNINGS = 20  # per second, so that a noisy child cannot fill the log
_MAX_ENDED = 1000

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Sender:
    process_id: bytes
    name: str
    accept: Callable[[Report], None]
    last_stamp: int = 0


class ReportRouter:
    def __init__(self) -> None:
        self._senders: dict[bytes, _Sender] = {}
        # A report may arrive just after its process has ended, which deserves no warning.
        self._ended: deque[bytes] = deque(maxlen=_MAX_ENDED)
        self._second = 0
        self._warnings = 0

    def expect(self, process_id: str, name: str, accept: Callable[[Report], None]) -> None:
        secret = process_id.encode()
        self._senders[sender_name(secret)] = _Sender(secret, name, accept)

    def forget(self, process_id: str) -> None:
        name = sender_name(process_id.encode())
        self._senders.pop(name, None)
        self._ended.append(name)

    def take_line(self, line: bytes) -> None:
        process_id, text = split_word(line)
        if process_id and (sender := self._find(sender_name(process_id), "the pipe")):
            self._deliver(sender, text)

    def take_signed(self, item: bytes) -> None:
        name, rest = split_word(item)
        if not (sender := self._find(name, "the server")):
            return
        given, content = split_word(rest)
        stamp, text = split_word(content)
        is_signed = hmac.compare_digest(given, signature(sender.process_id, content))
        if not is_signed or not stamp.isdigit() or len(stamp) > 20:
            self._drop(sender.name, "its signature is wrong")
        elif int(stamp) <= sender.last_stamp:
            self._drop(sender.name, "it repeats an earlier one, or was overtaken")
        else:
            sender.last_stamp = int(stamp)
            self._deliver(sender, text)

    def _find(self, name: bytes, source: str) -> _Sender | None:
        sender = self._senders.get(name)
        if not sender and name not in self._ended:
            self._drop(source, "it does not start with the ID of any of our processes")
        return sender

    def _deliver(self, sender: _Sender, text: bytes) -> None:
        try:
            report = Report.decode(text)
        except ValueError as error:
            self._drop(sender.name, str(error))
        else:
            sender.accept(report)

    def _drop(self, source: str, reason: str) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._warnings = second, 0
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            more = "; more this second go unlogged" if self._warnings == _MAX_WARNINGS else ""
            log.warning("dropped a report from %s: %s%s", source, reason, more)
