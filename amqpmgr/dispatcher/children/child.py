"""One operating-system process that we have proved to be ours, with its process group."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from amqpmgr import procfs
from amqpmgr.config.launch import Launch, LogSpec
from amqpmgr.dispatcher.logs.output import Output


@dataclass(slots=True, kw_only=True)
class ChildRecord:
    """All that the next dispatcher needs to adopt a child, even if the config has lost it."""

    key: str  # names its FIFOs
    process: int  # the serial of its Process
    secret: str  # its AMQPMGR_ID
    uid: int
    fingerprint: str
    logs: Sequence[LogSpec] = ()
    stop_signal: int = signal.SIGTERM
    stop_wait: float = 0
    stop_as_group: bool = False
    began: float  # like `kill_at`, on the monotonic clock, which all processes of a boot share
    pid: int = 0  # while it is 0, this is only the intent to start one
    started: int = 0  # as in procfs.Stat
    kill_at: float | None = None  # set when it is to stop
    is_signalled: bool = False

    def follow(self, launch: Launch) -> None:
        """Takes the settings that can change while it runs."""
        program = launch.program
        self.logs = launch.logs
        self.stop_signal = program.stopsignal
        self.stop_wait = program.stopwaitsecs
        # A worker finishes its message, which may need the commands that its handler is running.
        self.stop_as_group = program.stopasgroup and not program.is_worker


class Ending(NamedTuple):
    status: int | None  # as Popen.returncode; unknown for an adopted child
    lifetime: float
    last_lines: Sequence[str] = ()
    error: str | None = None  # why it never ran

    def __str__(self) -> str:
        if self.error:
            return self.error
        if self.status is None:
            return "exit status unknown"
        return (
            f"exit {self.status}" if self.status >= 0 else f"killed by {signal_name(-self.status)}"
        )

    def explained(self) -> str:
        return "\n".join((str(self), *(f"  | {line}" for line in self.last_lines)))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class Child:
    __slots__ = ("_pidfd", "_reap_fork", "_save", "is_adopted", "outputs", "record")

    def __init__(
        self,
        record: ChildRecord,
        pidfd: int,
        outputs: Sequence[Output],
        save: Callable[[ChildRecord], None],
        is_adopted: bool,
        reap_fork: Callable[[int], int | None] | None = None,
    ) -> None:
        """`reap_fork` is for one whose parent is a fork server."""
        self._reap_fork = reap_fork
        self.record = record
        self.outputs = outputs
        self._pidfd = pidfd
        self._save = save
        self.is_adopted = is_adopted

    @property
    def uptime(self) -> float:
        return time.monotonic() - self.record.began

    @property
    def last_lines(self) -> list[str]:
        return [line for output in self.outputs for line in output.last_lines]

    def watch(self, on_exit: Callable[[], None]) -> None:
        asyncio.get_running_loop().add_reader(self._pidfd, on_exit)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def ask_to_stop(self) -> float:
        """Signals it, once in all its life, and returns the time that it has left."""
        record = self.record
        if record.kill_at is None:
            record.kill_at = time.monotonic() + record.stop_wait
            self._save(record)
        if not record.is_signalled:
            send = self._send_to_group if record.stop_as_group else self.send
            with suppress(PermissionError):  # it made itself another user; time runs out instead
                send(record.stop_signal)
                send(signal.SIGCONT)  # a suspended process would never act on it
            record.is_signalled = True
            self._save(record)
        return record.kill_at - time.monotonic()

    def kill(self) -> None:
        with suppress(PermissionError):
            self._send_to_group(signal.SIGKILL)

    def reap(self) -> Ending:
        """Call it once it has exited. Until then its zombie keeps the group's number ours."""
        self.kill()
        status = None
        if self._reap_fork:
            status = self._reap_fork(self.record.pid)
        elif not self.is_adopted:
            status = os.waitstatus_to_exitcode(os.waitpid(self.record.pid, 0)[1])
        for output in self.outputs:
            output.finish()
        self._unwatch()
        return Ending(status, self.uptime, self.last_lines)

    def leave_running(self) -> None:
        for output in self.outputs:
            output.close()
        self._unwatch()

    def _unwatch(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)

    def _send_to_group(self, number: int) -> None:
        if self.is_adopted or self._reap_fork:
            # Init reaps an orphan. Its number is reused only once its group is empty.
            holder = procfs.stat(self.record.pid)
            if holder and holder.started != self.record.started:
                return
        with suppress(ProcessLookupError):
            os.killpg(self.record.pid, number)
