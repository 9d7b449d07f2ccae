"""What the scaler is told of a pool, and what it makes of several such readings."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

ENOUGH_MESSAGES = 8  # fewer say little about a rate
_SLOPE_SECONDS = 4.0


class Sample(NamedTuple):
    time: float
    ready: int
    size: int
    serving: int  # those of `size` that have finished booting
    done: float | None = None  # messages finished since the last reading
    load: float | None = None  # how many processes' worth of work is in flight


class Pace(NamedTuple):
    """How a pool of one size has coped with a backlog."""

    size: int
    seconds: float
    done: float  # unless `is_counted`, only the falls of the backlog, which arrivals can hide
    is_counted: bool
    has_risen: bool
    slope: float  # of the backlog, lately

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Pace":
        last = samples[-1]
        steps = [after.ready - before.ready for before, after in pairwise(samples)]
        counts = [sample.done for sample in samples[1:] if sample.done is not None]
        is_counted = len(counts) == len(steps)
        lately = next(
            (r for r in samples[:-1] if last.time - r.time <= _SLOPE_SECONDS), samples[-2]
        )
        return cls(
            size=last.size,
            seconds=last.time - samples[0].time,
            done=sum(counts) if is_counted else -sum(step for step in steps if step < 0),
            is_counted=is_counted,
            has_risen=max(steps) > 0,
            slope=(last.ready - lately.ready) / (last.time - lately.time),
        )

    @property
    def throughput(self) -> float | None:
        return self.done / self.seconds if self.is_counted or not self.has_risen else None

    def rate_each(self, expected: float) -> float:
        """With few messages done, `expected` counts as one more, so silence lowers it gradually."""
        if self.done >= ENOUGH_MESSAGES:
            return self.done / (self.size * self.seconds)
        return (self.done + 1) / (self.size * self.seconds + 1 / expected)
