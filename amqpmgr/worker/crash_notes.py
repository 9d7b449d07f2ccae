"""Finds the message that kills its process, at no cost to those that are delivered once.

A suspect is a redelivered message. Before it runs, the worker creates and locks a file, its crash
note, and removes that afterwards. A lock ends with its process, so an unlocked note means a crash.
A note is also kept for a message that ran past the broker's timeout. The file's size says which.
"""

import fcntl
import os
import time
from contextlib import suppress

from amqpmgr.message.message import Message
from amqpmgr.util import files
from amqpmgr.util.digests import digest

_KEPT_FOR = 7 * 86400  # its message may have been dealt with on another machine
_CRASHED, _TIMED_OUT = 1, 2


class CrashNote:
    """Opens or creates a message's note. If that fails, the message runs without one."""

    def __init__(self, folder: str, message: Message) -> None:
        identity = repr((message.queue, message.message_id, message.attempt)).encode()
        self._path = f"{folder}/{digest(identity + message.body, 16)}"
        self._descriptor: int | None = None
        self.existed = self.had_timed_out = False
        with suppress(OSError):
            self._lock()

    def remove(self) -> None:
        if self._descriptor is not None:
            files.remove(self._path)
        self.keep()

    def keep_as_timed_out(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.ftruncate(self._descriptor, _TIMED_OUT)
        self.keep()

    def keep(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _lock(self) -> None:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails if a duplicate runs
            info = os.fstat(descriptor)
            os.ftruncate(descriptor, info.st_size or _CRASHED)  # needs no room on a full disk
        except OSError:
            os.close(descriptor)
            raise
        if info.st_nlink:
            self._descriptor, self.existed = descriptor, bool(info.st_size)
            self.had_timed_out = info.st_size == _TIMED_OUT
        else:  # a duplicate has just finished, and removed the note
            os.close(descriptor)


def remove_old_notes(folder: str) -> None:
    with suppress(OSError), os.scandir(folder) as notes:
        for note in notes:
            if time.time() - note.stat().st_mtime > _KEPT_FOR:
                files.remove(note.path)
