"""The dispatcher's ends of the pipe and of a server's report queue."""

import asyncio
import fcntl
import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress

from amqpmgr.comm.report import MAX_REPORT_SIZE
from amqpmgr.transports.address import Address
from amqpmgr.transports.base import Transport
from amqpmgr.util import files
from amqpmgr.util.connection_thread import ConnectionThread

_CHUNK = 16 * 1024
_LINE_TIMEOUT = 0.2


def refuse_unsafe_pipe(info: os.stat_result, owner: int) -> None:
    """Whoever planted the file in a shared folder could read every child's ID from it."""
    files.refuse_foreign(info, owner)
    if not stat.S_ISFIFO(info.st_mode):
        raise FileExistsError("it exists and is not a FIFO")


class PipeListener:
    """The FIFO stays when the dispatcher goes: without it, a child's `1<>` would make a file."""

    def __init__(self, path: str, owner: int, take: Callable[[bytes], None]) -> None:
        self._take = take
        self._unfinished = b""
        self._timer: asyncio.TimerHandle | None = None
        self._descriptor = _open_fifo(path, owner)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._read)

    @property
    def is_in_place(self) -> bool:
        return os.fstat(self._descriptor).st_nlink > 0

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        os.close(self._descriptor)

    def _read(self) -> None:
        try:
            chunk = os.read(self._descriptor, _CHUNK)
        except BlockingIOError:  # a child that opened it with <> may read too
            return
        *lines, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[: MAX_REPORT_SIZE * 2]
        if self._timer:
            self._timer.cancel()
        if rest:  # left alone, it would spoil whichever report comes next
            self._timer = self._loop.call_later(_LINE_TIMEOUT, self._end_line)
        for line in lines:
            self._take(line)

    def _end_line(self) -> None:
        line, self._unfinished = self._unfinished, b""
        self._take(line)


def _open_fifo(path: str, owner: int) -> int:
    files.make_folder(os.path.dirname(path))
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)
        os.lchown(path, owner, -1)
    refuse_unsafe_pipe(os.lstat(path), owner)
    # Holding it for writing too means that it never reads as ended.
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        refuse_unsafe_pipe(os.fstat(descriptor), owner)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.fchmod(descriptor, 0o600)
    except OSError as error:
        os.close(descriptor)
        raise files.LockHeldError("") if isinstance(error, BlockingIOError) else error from None
    return descriptor


def server_listener(address: Address, take: Callable[[bytes], None]) -> ConnectionThread[Transport]:
    """A link, not yet started, that calls `take` on the running loop."""
    loop = asyncio.get_running_loop()

    def take_all(items: list[bytes], taken: threading.Event) -> None:
        taken.set()
        for item in items:
            take(item)

    def step(transport: Transport) -> None:
        if items := transport.receive(wait=True):
            taken = threading.Event()
            loop.call_soon_threadsafe(take_all, items, taken)
            taken.wait(1)  # a flood then waits on the server, not in our memory

    return ConnectionThread("reports", address.connect, step)
