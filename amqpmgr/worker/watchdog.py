"""Has the kernel end a worker whose handler is stuck in C code that keeps the GIL."""

import os
import signal
import threading
from collections.abc import Callable

GRACE = 2.0  # for an overdue handler to clean up


class Watchdog:
    """A timer of CPU time, which runs out only if no thread of ours can reset it."""

    def __init__(self, longest_timeout: Callable[[], float]) -> None:
        """`longest_timeout` gives that of the running attempts, or 0 if they have none."""
        self._longest_timeout = longest_timeout
        self._armed_for = 0.0
        self._lock = threading.Lock()

    def reset(self) -> None:
        with self._lock:
            self._arm()

    def cover(self, timeout: float) -> None:
        """Call it before a function runs, as that may keep the GIL from its first line."""
        if not timeout and not self._armed_for:  # the usual case, which should not pay for a lock
            return
        with self._lock:
            if timeout != self._armed_for:
                self._arm()

    def _arm(self) -> None:
        if timeout := self._longest_timeout():
            signal.setitimer(signal.ITIMER_VIRTUAL, timeout + GRACE + (os.cpu_count() or 1))
        elif self._armed_for:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        self._armed_for = timeout
