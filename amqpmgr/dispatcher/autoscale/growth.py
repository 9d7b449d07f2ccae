"""Works out how many processes a backlog needs, and how many of them to start now."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from amqpmgr.dispatcher.autoscale.sampler import Sample

_ENOUGH_MESSAGES = 8  # fewer say little about a rate
_GUESSED_RATE = 1.0  # messages a second for each process, until a rate is measured
_RATE_WINDOW = 30.0
_SLOPE_WINDOW = 4.0
_MIN_STEP = 4
_TRIAL_SECONDS = 1.9  # for which a size is measured before the next step
_MIN_GAIN = 0.25  # the share of the expected extra throughput that a step must bring
_PLATEAU_SECONDS = 300.0  # then one more step is tried, as the messages may only have got slower


class Measurement(NamedTuple):
    """How a pool of a constant size has worked on a backlog."""

    size: int
    seconds: float
    done: float  # messages finished
    is_counted: bool  # if not, `done` only adds up the falls of the backlog, which arrivals hide
    has_risen: bool
    slope: float  # the recent change of the backlog, in messages a second

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Measurement":
        last = samples[-1]
        changes = [after.ready - before.ready for before, after in pairwise(samples)]
        counts = [sample.done for sample in samples[1:] if sample.done is not None]
        is_counted = len(counts) == len(changes)
        recent = next((s for s in samples[:-1] if last.time - s.time <= _SLOPE_WINDOW), samples[-2])
        return cls(
            size=last.size,
            seconds=last.time - samples[0].time,
            done=sum(counts) if is_counted else -sum(change for change in changes if change < 0),
            is_counted=is_counted,
            has_risen=max(changes) > 0,
            slope=(last.ready - recent.ready) / (last.time - recent.time),
        )

    @property
    def throughput(self) -> float | None:
        """The pool's messages a second, or None if arrivals have hidden them."""
        return self.done / self.seconds if self.is_counted or not self.has_risen else None

    def rate_each(self, expected: float) -> float:
        """Returns the messages a second of one process."""
        if self.done >= _ENOUGH_MESSAGES:
            return self.done / (self.size * self.seconds)
        # Add one message at the expected rate, so that a quiet spell lowers the rate gradually.
        return (self.done + 1) / (self.size * self.seconds + 1 / expected)


class GrowthPolicy:
    """Grows a pool in steps, each of which adds four processes or doubles it.

    A step that brings too little throughput, as when a database is the limit, is a plateau.
    Growth then stops for a while.
    """

    def __init__(self) -> None:
        self._rate: float | None = None  # of one process, as last measured
        self._proven_size = 0  # it has paid off before, so it is reached in one step
        self._backlog_since: float | None = None
        self._samples: list[Sample] = []  # of this backlog, since the present size has booted
        self._base_size = 0  # before the present step
        self._base: Measurement | None = None  # of that size
        self._plateau_since: float | None = None
        self.reason = ""
        self.obstacle: str | None = None

    def forget_backlog(self) -> None:
        self._backlog_since = self._base = self._plateau_since = self.obstacle = None
        self._samples = []

    def need(self, sample: Sample, target_wait: float) -> int | None:
        """Returns the size that clears the backlog in time, or None if the backlog is harmless."""
        if not sample.ready:
            self.forget_backlog()
            return None
        if self._backlog_since is None:
            self._backlog_since, self._base_size = sample.time, sample.size
        age = sample.time - self._backlog_since
        if measured := self._measure(sample, max(_RATE_WINDOW, target_wait)):
            self._review_step(sample, measured)
            need = self._need_from(measured, sample.ready, target_wait, age)
        elif age or self._rate or not sample.size:
            need = ceil(sample.ready / (target_wait * self.rate))
            self.reason = f"{sample.ready:,} waiting"
        else:  # the backlog is new and the rate unknown, so see whether it is gone next time
            return None
        return need and min(need, sample.serving + sample.ready)  # no more than there are messages

    @property
    def rate(self) -> float:
        return self._rate or _GUESSED_RATE

    @property
    def step_limit(self) -> int:
        """The largest size that the present step may reach."""
        if self._plateau_since is not None:
            return 0
        return max(self._base_size * 2, self._base_size + _MIN_STEP, self._proven_size)

    def _measure(self, sample: Sample, window: float) -> Measurement | None:
        self._samples = [
            earlier
            for earlier in self._samples
            if earlier.size == sample.size and sample.time - earlier.time <= window
        ]
        if self._samples or sample.serving == sample.size > 0:
            self._samples.append(sample)
        return Measurement.of(self._samples) if len(self._samples) > 1 else None

    def _need_from(
        self, measured: Measurement, ready: int, target_wait: float, age: float
    ) -> int | None:
        rate, slope = measured.rate_each(self.rate), measured.slope
        # An uncounted rate is too low. So at first, trust an earlier one that was higher.
        if not measured.is_counted and self._rate and age < target_wait:
            rate = max(rate, self._rate)
        if measured.done >= _ENOUGH_MESSAGES and measured.throughput:
            self._rate = rate
        capacity = rate * measured.size
        # Ignore a backlog that clears well in time. An uncounted rate overstates the wait.
        if ready / capacity < target_wait / (5 if measured.is_counted else 2):
            return None
        if measured.is_counted and measured.done:
            arriving = max(capacity + slope, 0)
            trend = f"{_rounded(arriving)}/s arriving, {_rounded(rate)}/s for each process"
        elif slope:
            trend = f"{'rising' if slope > 0 else 'falling'} by {_rounded(abs(slope))}/s"
        else:
            trend = f"unchanged for {measured.seconds:.0f} s"
        self.reason = f"{ready:,} waiting, {trend}"
        # Add processes to stop the rise, and to clear the backlog in the time that is left.
        time_left = max(target_wait - age, target_wait / 2)
        need = measured.size + (slope + ready / time_left) / rate
        if measured.throughput is None:  # the rate is unsure, so add at most 25% for the rise
            need = min(need, measured.size * 1.25 + ready / time_left / self.rate)
        return max(ceil(need), 1)

    def _review_step(self, sample: Sample, measured: Measurement) -> None:
        """Makes the present size the base of the next step, unless it has yet to prove itself."""
        if sample.size > self._base_size:
            # A short trial, or a gain in size of under a half, would be lost in the noise.
            if measured.seconds < _TRIAL_SECONDS or sample.size < self._base_size * 1.5:
                return
            if self._is_on_plateau(sample.time, measured):
                return
        self._base_size, self._base = sample.size, measured
        self._plateau_since = self.obstacle = None

    def _is_on_plateau(self, now: float, measured: Measurement) -> bool:
        base, throughput = self._base, measured.throughput
        if not base or not base.throughput or base.done < _ENOUGH_MESSAGES or throughput is None:
            return False  # there is nothing to compare
        expected_gain = measured.size / base.size - 1
        if throughput >= base.throughput * (1 + _MIN_GAIN * expected_gain):
            self._proven_size = max(self._proven_size, measured.size)
            return False
        if self._plateau_since is None:
            self._plateau_since, self._proven_size = now, base.size
            self.obstacle = (
                f"more processes bring no more throughput: {measured.size} handle "
                f"{_rounded(throughput)}/s, and {base.size} handled {_rounded(base.throughput)}/s"
            )
        return now - self._plateau_since < _PLATEAU_SECONDS


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
