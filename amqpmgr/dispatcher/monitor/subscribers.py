"""Tells from a queue's consumer count alone which processes are subscribed, where it can."""

from collections.abc import Callable, Collection
from itertools import cycle
from typing import Generic, TypeVar

T = TypeVar("T")

_ROUNDS_BETWEEN_LOOKS = 5


class SubscriberTracker(Generic[T]):
    def __init__(self) -> None:
        self._foreign_consumers: int | None = None  # consumers that are not known to be ours
        self.seen: set[T] = set()  # those that were seen subscribed
        self.lost: set[T] = set()  # those of them that certainly are no longer
        self.unidentified = 0  # this many more have lost it, but nothing says which

    def update(
        self,
        count: int,
        live: Collection[T],
        young: Collection[T],
        others: int,
        is_connected: Callable[[T], bool],
    ) -> None:
        """`young` ones may be about to subscribe. Any `others` of ours may count, or may not."""
        self.seen.intersection_update(live)
        young = [process for process in young if process not in self.seen]
        if self._foreign_consumers is None:
            self._foreign_consumers = max(count - len(live) - others, 0)
        self.lost &= self.seen
        if count > len(self.seen - self.lost) + self._foreign_consumers + len(young) + others:
            self.lost = set()  # one of them may be back
        self.lost |= _newly_lost(
            self.seen - self.lost, count, self._foreign_consumers, is_connected
        )
        spare = count - len(self.seen) + len(self.lost)
        self.unidentified = max(-spare, 0)
        if young and spare - others - self._foreign_consumers >= len(young):
            self.seen.update(young)
            spare, young = spare - len(young), []
        # While ours come or go, a higher count proves no new stranger.
        self._foreign_consumers = max(
            min(spare, self._foreign_consumers) if young or others else spare, 0
        )


class SharedSubscriberTracker(Generic[T]):
    """For a queue that other nodes consume too. One of theirs may arrive just as one of ours
    leaves, so it goes by connections, which it looks at now and then and when the count is off.
    """

    def __init__(self) -> None:
        self._turns = cycle(range(_ROUNDS_BETWEEN_LOOKS))
        self._were_connected: set[T] = set()
        self.remote_consumers = 0  # the consumers that the other nodes account for
        self.seen: set[T] = set()
        self.lost: set[T] = set()
        self.unidentified = 0

    def update(
        self,
        count: int,
        live: Collection[T],
        young: Collection[T],
        others: int,
        is_connected: Callable[[T], bool],
    ) -> None:
        for known in (self.seen, self.lost, self._were_connected):
            known.intersection_update(live)
        spare = count - self.remote_consumers - len(self.seen - self.lost)
        has_unseen = len(self.seen) < len(live) and spare > others
        if next(self._turns) == 0 or spare < 0 or has_unseen or self.lost:
            connected = set(filter(is_connected, live))
            if len(connected - self.seen) <= spare - others:
                self.seen |= connected
            self._were_connected |= connected & self.seen
            self.lost = self._were_connected - connected
        if not count:
            self.lost = set(self.seen)
        spare = count - self.remote_consumers - len(self.seen - self.lost)
        self.unidentified = min(max(-spare, 0), len(self.seen))


def _newly_lost(
    seen: set[T], count: int, foreign_consumers: int, is_connected: Callable[[T], bool]
) -> set[T]:
    if not count:
        return seen
    if (missing := len(seen) + foreign_consumers - count) <= 0:
        return set()
    cut_off = {process for process in seen if not is_connected(process)}
    # If more seem so than are missing, they reach the broker in a way that we cannot see.
    return cut_off if len(cut_off) <= missing else set()
