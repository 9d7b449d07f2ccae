"""Infers from a queue's consumer count which commands are subscribed, where that is possible."""

from collections.abc import Callable, Collection
from itertools import cycle
from typing import Generic, TypeVar

T = TypeVar("T")

_ROUNDS_BETWEEN_CHECKS = 5


class SubscriberTracker(Generic[T]):
    def __init__(self) -> None:
        self._foreign: int | None = None  # consumers that are not known to be ours
        self.seen: set[T] = set()  # processes that were seen subscribed
        self.lost: set[T] = set()  # those of `seen` that are certainly no longer subscribed
        self.unidentified = 0  # this many more are lost, but nothing shows which

    def update(
        self,
        count: int,
        tracked: Collection[T],
        starting: Collection[T],
        untracked: int,
        is_connected: Callable[[T], bool],
    ) -> None:
        """Explains the broker's `count` of consumers.

        Of the `tracked` processes, those in `starting` may subscribe soon. We have `untracked`
        more processes, each of which may or may not be in the count.
        """
        self.seen.intersection_update(tracked)
        starting = [process for process in starting if process not in self.seen]
        if self._foreign is None:
            self._foreign = max(count - len(tracked) - untracked, 0)
        self.lost &= self.seen
        if count > len(self.seen - self.lost) + self._foreign + len(starting) + untracked:
            self.lost = set()  # the count is too high, so one of them may be back
        self.lost |= _newly_lost(self.seen - self.lost, count, self._foreign, is_connected)
        unexplained = count - len(self.seen) + len(self.lost)
        self.unidentified = max(-unexplained, 0)
        if starting and unexplained - untracked - self._foreign >= len(starting):
            self.seen.update(starting)
            unexplained, starting = unexplained - len(starting), []
        # While our own processes come or go, a higher count does not prove a foreign consumer.
        if starting or untracked:
            unexplained = min(unexplained, self._foreign)
        self._foreign = max(unexplained, 0)


class SharedSubscriberTracker(Generic[T]):
    """Tracks a queue that other nodes consume too.

    A remote consumer may arrive just as a local one leaves, so the count alone proves nothing.
    This goes by connections, which it checks every few rounds and whenever the count is off.
    """

    def __init__(self) -> None:
        self._rounds = cycle(range(_ROUNDS_BETWEEN_CHECKS))
        self._were_connected: set[T] = set()
        self.remote_consumers = 0  # as the other nodes report them
        self.seen: set[T] = set()
        self.lost: set[T] = set()
        self.unidentified = 0

    def update(
        self,
        count: int,
        tracked: Collection[T],
        starting: Collection[T],
        untracked: int,
        is_connected: Callable[[T], bool],
    ) -> None:
        for known in (self.seen, self.lost, self._were_connected):
            known.intersection_update(tracked)
        unexplained = count - self.remote_consumers - len(self.seen - self.lost)
        has_unseen = len(self.seen) < len(tracked) and unexplained > untracked
        if next(self._rounds) == 0 or unexplained < 0 or has_unseen or self.lost:
            connected = set(filter(is_connected, tracked))
            if len(connected - self.seen) <= unexplained - untracked:
                self.seen |= connected
            self._were_connected |= connected & self.seen
            self.lost = self._were_connected - connected
        if not count:
            self.lost = set(self.seen)
        unexplained = count - self.remote_consumers - len(self.seen - self.lost)
        self.unidentified = min(max(-unexplained, 0), len(self.seen))


def _newly_lost(
    seen: set[T], count: int, foreign: int, is_connected: Callable[[T], bool]
) -> set[T]:
    if not count:
        return seen
    if (missing := len(seen) + foreign - count) <= 0:
        return set()
    disconnected = {process for process in seen if not is_connected(process)}
    # If more seem disconnected than are missing, their connections are hidden, as by a proxy.
    return disconnected if len(disconnected) <= missing else set()
