"""Keeps the last few seconds of one queue's depth, and derives its rates from them."""

from collections import deque
from typing import NamedTuple

_WINDOW = 10.0


class _DepthSample(NamedTuple):
    time: float
    ready: int
    done: float | None


class Flow:
    def __init__(self) -> None:
        self._samples: deque[_DepthSample] = deque()
        self.ready = 0
        self.done: float | None = None  # a running total of finished messages, if known
        self.fell_at = float("-inf")
        self.moved_at = 0.0  # when a message last left, or none was waiting
        self.empty_at = 0.0

    def record(self, now: float, ready: int, done: float | None) -> None:
        samples = self._samples
        if ready < self.ready:
            self.fell_at = self.moved_at = now
        if not ready or not samples:
            self.empty_at = self.moved_at = now
        if done is not None and self.done is not None and done != self.done:
            self.moved_at = now
            if done < self.done:  # a tube's total starts again when the tube has been unused
                samples.clear()
        self.ready, self.done = ready, done
        samples.append(_DepthSample(now, ready, done))
        while len(samples) > 2 and now - samples[0].time > _WINDOW:
            samples.popleft()

    def forget(self) -> None:
        self._samples.clear()
        self.ready, self.done = 0, None

    @property
    def rates(self) -> tuple[float, float] | None:
        """The messages a second in and out, or None if finished messages are not counted."""
        counted = [sample for sample in self._samples if sample.done is not None]
        if len(counted) < 2 or self.done is None:
            return None
        first, last = counted[0], counted[-1]
        done, seconds = self.done - (first.done or 0), last.time - first.time
        return max(done + last.ready - first.ready, 0) / seconds, done / seconds

    def wait(self, now: float, api_rate_out: float | None) -> float:
        """Estimates a new message's wait. Without a rate, that is the age of the backlog."""
        age = now - self.empty_at
        out = self.rates[1] if self.rates else api_rate_out
        # A rate from before the backlog shows how few messages came, not how many can be taken.
        if out and age > _WINDOW:
            return self.ready / out
        return min(self.ready / self.drain, age) if self.drain else age

    @property
    def drain(self) -> float:
        """How fast the backlog falls. It is measured from the peak, to leave out a burst."""
        if not self._samples:
            return 0.0
        peak, last = max(self._samples, key=lambda sample: sample.ready), self._samples[-1]
        return (peak.ready - last.ready) / (last.time - peak.time) if peak is not last else 0.0
