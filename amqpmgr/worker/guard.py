"""Says whether this machine is fit to take another message."""

import os
import threading
import time

from amqpmgr.config.program import Program
from amqpmgr.util import procfs
from amqpmgr.util.errors import cause

_INTERVAL = 0.5
_HUNG_AFTER = 5.0
_SHORTEST_HOLD = 3.0  # or a figure at its limit would make the worker subscribe again and again


class Guard:
    """It looks in a thread of its own, since a call on a hung mount never returns."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._found: str | None = None
        self._asking: tuple[str, float] | None = None  # which folder, and since when
        self._has_looked = threading.Event()
        threading.Thread(target=self._keep_looking, name="guard", daemon=True).start()
        self._has_looked.wait(_HUNG_AFTER + _INTERVAL)

    @staticmethod
    def is_needed(program: Program) -> bool:
        limits = program.max_load, program.min_free_memory, program.min_free_disk
        return any((*limits, program.require_mount))

    @property
    def objection(self) -> str | None:
        if (asking := self._asking) and time.monotonic() - asking[1] > _HUNG_AFTER:
            return f"{asking[0]} does not answer"
        return self._found

    def _keep_looking(self) -> None:
        while True:
            try:
                self._found = self._look()
            except OSError as error:
                self._found = f"cannot use {error.filename or 'a folder'}: {cause(error)}"
            self._asking = None
            self._has_looked.set()
            time.sleep(_SHORTEST_HOLD if self._found else _INTERVAL)

    def _look(self) -> str | None:
        """No text holds a figure that moves, so that each cause is logged once."""
        program = self._program
        if program.max_load and os.getloadavg()[0] > program.max_load:
            return f"the load is over max_load = {program.max_load:g}"
        if program.min_free_memory and procfs.available_memory() < program.min_free_memory:
            return f"less than min_free_memory = {program.min_free_memory >> 20}MB is available"
        for folder in (*program.require_mount, *[os.getcwd()] * bool(program.min_free_disk)):
            self._asking = folder, time.monotonic()
            if folder in program.require_mount and not procfs.is_mount(folder):
                return f"{folder} is not mounted (require_mount)"
            space = os.statvfs(folder)  # unlike stat, never answered from a cache
            if space.f_bavail * space.f_frsize < program.min_free_disk:
                return f"{folder} has less than min_free_disk = {program.min_free_disk >> 20}MB"
        return None
