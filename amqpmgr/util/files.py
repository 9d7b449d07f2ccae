"""Creating, replacing and locking files in folders that other users may share."""

import fcntl
import os
import stat
import tempfile
from contextlib import suppress
from typing import Self


def make_folder(path: str, mode: int = 0o755) -> None:
    """Creates a folder and its missing parents with `mode`, whatever the umask."""
    if os.path.isdir(path):
        return
    make_folder(os.path.dirname(path))
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        if not os.path.isdir(path):
            raise NotADirectoryError(f"{path} is not a folder") from None
    else:
        os.chmod(path, mode)


def write_beside(path: str, content: bytes, mode: int, owner: int = -1) -> str:
    """Writes a hidden temporary file in the folder of `path`, and returns its name."""
    folder, name = os.path.split(path)
    descriptor, temporary = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            os.fchown(descriptor, owner, -1)
            file.write(content)
    except OSError:
        os.unlink(temporary)
        raise
    return temporary


def replace(path: str, content: bytes, mode: int = 0o600, owner: int = -1) -> None:
    """Writes a file so that no reader sees half of it and no link is followed."""
    temporary = write_beside(path, content, mode, owner)
    try:
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise


def remove(path: str) -> None:
    """Removes a file, and ignores failure, since a leftover file does no harm."""
    with suppress(OSError):
        os.unlink(path)


def refuse_foreign(info: os.stat_result, owner: int) -> None:
    """Raises unless `info`, from lstat, describes something that `owner` put there."""
    if stat.S_ISLNK(info.st_mode):
        raise PermissionError("it is a symbolic link")
    if info.st_uid != owner:
        raise PermissionError(f"it belongs to another user (uid {info.st_uid})")


def refuse_unless_pid_file(path: str) -> None:
    """Raises unless the file is missing, holds a pid, or is blank as after a power cut."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(4096).strip(b"0123456789 \t\r\n\0"):
                raise FileExistsError("it holds something other than a pid")


class LockHeldError(OSError):
    def __init__(self, pid: str) -> None:
        super().__init__(f"another amqpmgr{f' (pid {pid})' if pid else ''} is using it")


def lock_holder(path: str) -> tuple[int, int] | None:
    """Returns the pid and uid that hold a PidLock, without trying to take the lock."""
    with suppress(OSError, ValueError), open(path, "rb") as file, open("/proc/locks") as locks:
        pid, info = int(file.read(20)), os.fstat(file.fileno())
        if any(f" {pid} " in lock and f":{info.st_ino} " in lock for lock in locks):
            return pid, info.st_uid
    return None


class PidLock:
    """A file that holds this process's pid, locked for as long as the process lives.

    The kernel drops the lock on any kind of exit, so a file left behind means nothing.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> Self:
        make_folder(os.path.dirname(self._path))
        while not self._acquire():
            pass
        os.ftruncate(self._descriptor, 0)
        os.write(self._descriptor, b"%d\n" % os.getpid())
        return self

    def repair(self) -> None:
        """Puts the file back if it was deleted."""
        if not os.path.lexists(self._path):
            deleted = self._descriptor
            self.__enter__()
            os.close(deleted)

    def __exit__(self, *_: object) -> None:
        remove(self._path)
        os.close(self._descriptor)

    def _acquire(self) -> bool:
        with suppress(FileNotFoundError):
            info = os.lstat(self._path)
            if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1:
                raise PermissionError("it is a link, or not a regular file")
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 20).decode(errors="replace").strip()
            os.close(descriptor)
            raise LockHeldError(holder) from None
        if os.fstat(descriptor).st_nlink == 0:  # its last holder removed it as we opened it
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        return True
