"""How many processes a backlog needs, and how many of those to start now."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from amqpmgr.dispatcher.autoscale.sampler import Sample

_ENOUGH_MESSAGES = 8  # fewer say little about a rate
_SLOPE_SECONDS = 4.0
_GUESSED_RATE = 1.0  # messages a second for each process, until one is measured
_WINDOW = 30.0
_SMALLEST_STEP = 4
_TRIAL = 1.9  # seconds for which a size is measured before the next step
_LEAST_GAIN = 0.25  # of what the added processes should bring
_PLATEAU_LASTS = 300.0  # then it tries one more step, as the messages may just have got slower


class Measurement(NamedTuple):
    """How a pool of one size has coped with a backlog."""

    size: int
    seconds: float
    done: float  # unless `is_counted`, only the falls of the backlog, which arrivals can hide
    is_counted: bool
    has_risen: bool
    slope: float  # of the backlog, lately

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Measurement":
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
        if self.done >= _ENOUGH_MESSAGES:
            return self.done / (self.size * self.seconds)
        return (self.done + 1) / (self.size * self.seconds + 1 / expected)


class GrowthPolicy:
    """It grows in steps that at most double, and checks that each step brought throughput."""

    def __init__(self) -> None:
        self._rate: float | None = None  # for each process, as last measured
        self._proven = 0  # a size that has paid off before needs no steps
        self._began: float | None = None  # of the backlog
        self._stretch: list[Sample] = []  # with a backlog, and all of one size serving
        self._base = 0  # the size that the present step started from
        self._base_pace: Measurement | None = None
        self._plateau_since: float | None = None
        self.reason = ""
        self.obstacle: str | None = None

    def forget_backlog(self) -> None:
        self._began = self._base_pace = self._plateau_since = self.obstacle = None
        self._stretch = []

    def need(self, now: Sample, target_wait: float) -> int | None:
        """To clear the backlog in time. None if there is none to speak of."""
        if not now.ready:
            self.forget_backlog()
            return None
        if self._began is None:
            self._began, self._base = now.time, now.size
        age = now.time - self._began
        if pace := self._measure(now, max(_WINDOW, target_wait)):
            self._judge_step(now, pace)
            need = self._need_at(pace, now.ready, target_wait, age)
        elif age or self._rate or not now.size:
            need = ceil(now.ready / (target_wait * self.rate))
            self.reason = f"{now.ready:,} waiting"
        else:  # at first sight, fast consumers may have cleared it by the next
            return None
        return need and min(need, now.serving + now.ready)

    @property
    def rate(self) -> float:
        return self._rate or _GUESSED_RATE

    @property
    def limit(self) -> int:
        if self._plateau_since is not None:
            return 0
        return max(self._base * 2, self._base + _SMALLEST_STEP, self._proven)

    def _measure(self, now: Sample, window: float) -> Measurement | None:
        self._stretch = [
            earlier
            for earlier in self._stretch
            if earlier.size == now.size and now.time - earlier.time <= window
        ]
        if self._stretch or now.serving == now.size > 0:
            self._stretch.append(now)
        return Measurement.of(self._stretch) if len(self._stretch) > 1 else None

    def _need_at(self, pace: Measurement, ready: int, target_wait: float, age: float) -> int | None:
        rate = pace.rate_each(self.rate)
        if not pace.is_counted and self._rate and age < target_wait:
            rate = max(rate, self._rate)
        if pace.done >= _ENOUGH_MESSAGES and pace.throughput:
            self._rate = rate
        capacity = rate * pace.size
        # A rate from falls alone is too low, so it takes a longer wait to be sure.
        if ready / capacity < target_wait / (5 if pace.is_counted else 2):
            return None
        if pace.is_counted and pace.done:
            arriving = max(capacity + pace.slope, 0)
            trend = f"{_rounded(arriving)}/s arriving, {_rounded(rate)}/s for each process"
        elif pace.slope:
            trend = f"{'rising' if pace.slope > 0 else 'falling'} by {_rounded(abs(pace.slope))}/s"
        else:
            trend = f"unchanged for {pace.seconds:.0f} s"
        self.reason = f"{ready:,} waiting, {trend}"
        time_left = max(target_wait - age, target_wait / 2)
        need = pace.size + (pace.slope + ready / time_left) / rate
        if pace.throughput is None:  # arrivals hide the rate, so only a large backlog means more
            need = min(need, pace.size * 1.25 + ready / time_left / self.rate)
        return max(ceil(need), 1)

    def _judge_step(self, now: Sample, pace: Measurement) -> None:
        if now.size > self._base:
            if pace.seconds < _TRIAL or now.size < self._base * 1.5:  # noise would hide less
                return
            if self._has_not_paid_off(now, pace):
                return
        self._base, self._base_pace = now.size, pace
        self._plateau_since = self.obstacle = None

    def _has_not_paid_off(self, now: Sample, pace: Measurement) -> bool:
        base = self._base_pace
        if not base or not base.throughput or pace.throughput is None:
            return False
        if base.done < _ENOUGH_MESSAGES:
            return False
        if pace.throughput >= base.throughput * (1 + _LEAST_GAIN * (pace.size / base.size - 1)):
            self._proven = max(self._proven, pace.size)
            return False
        if self._plateau_since is None:
            self._plateau_since, self._proven = now.time, base.size
            self.obstacle = (
                f"more processes bring no more throughput: {pace.size} handle "
                f"{_rounded(pace.throughput)}/s, and {base.size} handled "
                f"{_rounded(base.throughput)}/s"
            )
        return now.time - self._plateau_since < _PLATEAU_LASTS


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
