"""Remembers the sessions that were signed out of, until their cookies have expired.

Each is an empty file, so a web process that starts later, or runs beside this one, knows it too.
Signing in writes nothing, and so works on a full disk.
"""

import os
import time
from contextlib import suppress

from amqpmgr.util import files
from amqpmgr.util.errors import Error, cause


class EndedSessions:
    def __init__(self, folder: str, lifetime: float) -> None:
        self._folder = folder
        self._lifetime = lifetime

    def __contains__(self, session_id: str) -> bool:
        return os.path.lexists(f"{self._folder}/{session_id}")

    def add(self, session_id: str) -> None:
        try:
            files.make_folder(self._folder, 0o700)
            self._remove_expired()
            files.replace(f"{self._folder}/{session_id}", b"")
        except OSError as error:
            raise Error(f"cannot write to the state folder: {cause(error)}") from None

    def _remove_expired(self) -> None:
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                if entry.stat().st_mtime + self._lifetime < time.time():
                    files.remove(entry.path)
