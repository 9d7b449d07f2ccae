"""How a worker is told to stop."""

import os
import signal
import time
from collections.abc import Callable


class Stopping:
    """A plain flag, because a signal handler cannot safely set a threading.Event."""

    is_asked = False

    def pause(self, seconds: float) -> bool:
        """Whether it is still to go on."""
        deadline = time.monotonic() + seconds
        while not self.is_asked and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
        return not self.is_asked


def stop_on(numbers: set[signal.Signals], stop: Callable[[], None]) -> None:
    """A fork gets the usual handlers back, or multiprocessing could never terminate it."""
    usual = {number: signal.signal(number, lambda *_: stop()) for number in numbers}

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def restore() -> None:
        while usual:  # once: a fork of the fork keeps whatever that has set
            signal.signal(*usual.popitem())
        unblock()

    def block() -> None:  # a signal that came before `restore` would be lost
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
