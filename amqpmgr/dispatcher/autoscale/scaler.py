"""Decides the size of one pool. It uses only samples, so it can be tested without a clock."""

from collections import deque
from math import ceil
from typing import NamedTuple

from amqpmgr.config.program import Program
from amqpmgr.dispatcher.autoscale.growth import GrowthPolicy
from amqpmgr.dispatcher.autoscale.sampler import Sample

_TARGET_UTILIZATION = 0.8  # after shrinking, which leaves room for uneven arrivals
_LOAD_WINDOW = 10.0
_SHRINK_INTERVAL = 5.0
_MAX_BACKOFF = 8
_SMALL_BACKLOG = 10  # messages for each process


class ScaleDecision(NamedTuple):
    size: int  # to have now
    need: int  # the size that the pool would have without steps and delays
    reason: str = ""
    obstacle: str | None = None  # why the pool does not grow to its need


class Scaler:
    """Grows a pool during a backlog, and shrinks it once fewer processes have long been enough.

    If a shrink brings the backlog back, it was premature, and the next one waits twice as long.
    """

    def __init__(self) -> None:
        self._growth = GrowthPolicy()
        self._loads: deque[Sample] = deque()
        self._peaks: deque[tuple[float, int]] = deque()  # (time, need), with falling needs
        self._last_shrink: Sample | None = None  # while it may still prove premature
        self._backoff = 1  # multiplies scale_down_after
        self._regrown_at = 0.0  # when the pool last grew after a shrink
        self._too_few = 0  # midway between the sizes before and after the last premature shrink

    def pause(self) -> None:
        """Forgets the recent samples, which say nothing about the time after a gap."""
        self._growth.forget_backlog()
        self._loads.clear()
        self._peaks.clear()

    def decide(self, program: Program, sample: Sample) -> ScaleDecision:
        least, most = program.bounds or (sample.size, sample.size)
        for_load = self._need_for_load(sample, program.scale_down_after)
        for_backlog = self._growth.need(sample, program.target_wait)
        need = min(max(for_backlog or for_load, least), most)
        self._expire_backoff(program, sample.time)
        if for_backlog:
            return self._grow(sample, need)
        delay = program.scale_down_after * self._backoff
        # With no history, the present size counts as needed, so the full delay comes first.
        peak = self._peak_need(sample.time, need if self._peaks else sample.size, delay)
        if peak >= sample.size or sample.ready:
            return ScaleDecision(sample.size, min(need, sample.size))
        return self._shrink(sample, need, peak, delay)

    def _expire_backoff(self, program: Program, now: float) -> None:
        """Resets the back-off once a shrink has lasted, or the last premature one is long ago."""
        trial = max(2 * program.target_wait, program.scale_down_after)
        has_lasted = self._last_shrink and now - self._last_shrink.time > trial
        is_long_ago = now - self._regrown_at > 2 * _MAX_BACKOFF * program.scale_down_after
        if has_lasted or (self._backoff > 1 and is_long_ago):
            self._last_shrink, self._backoff = None, 1
        if is_long_ago:
            self._too_few = 0

    def _grow(self, sample: Sample, need: int) -> ScaleDecision:
        size = max(min(need, self._growth.step_limit), sample.size)
        self._peaks = deque([(sample.time, size)])
        if size > sample.size and self._last_shrink:
            self._review_shrink(self._last_shrink, sample)
            self._last_shrink = None
        if need > size and self._growth.obstacle:
            return ScaleDecision(size, size, self._growth.reason, self._growth.obstacle)
        return ScaleDecision(size, need, self._growth.reason)

    def _review_shrink(self, before: Sample, sample: Sample) -> None:
        """Backs off if the backlog is small enough to come from the shrink, and not a new burst."""
        processes = min(before.size, 2 * sample.size + 1)
        messages_each = max(self._growth.rate * (sample.time - before.time), _SMALL_BACKLOG)
        self._regrown_at = sample.time
        if sample.ready <= processes * messages_each:
            self._backoff = min(self._backoff * 2, _MAX_BACKOFF)
            self._too_few = (before.size + sample.size - 1) // 2
        else:
            self._backoff, self._too_few = 1, 0

    def _shrink(self, sample: Sample, need: int, peak: int, delay: float) -> ScaleDecision:
        last = self._last_shrink
        if last and sample.time - last.time < min(_SHRINK_INTERVAL, delay):
            return ScaleDecision(sample.size, need)
        if sample.load is None:  # busy and idle look alike, so try with half the processes
            size, reason = max(peak, sample.size // 2, self._too_few + 1), "no backlog"
            if size >= sample.size:
                return ScaleDecision(sample.size, need)
        else:
            size, reason = peak, f"no more than {peak} needed" if peak else "idle"
        self._last_shrink = sample
        return ScaleDecision(size, need, f"{reason} for {delay:g} s")

    def _need_for_load(self, sample: Sample, max_window: float) -> int:
        """Returns how many processes the recent average of the work in flight needs."""
        if sample.load is None:
            self._loads.clear()
            return 1  # the last process may be running a message
        loads = self._loads
        loads.append(sample)
        while sample.time - loads[0].time > min(_LOAD_WINDOW, max_window):
            loads.popleft()
        load = sum(each.load or 0 for each in loads) / len(loads)
        if any(each.done for each in loads):
            return max(ceil(load / _TARGET_UTILIZATION), 1)
        return ceil(load)

    def _peak_need(self, now: float, need: int, seconds: float) -> int:
        """Records `need`, and returns the highest need of the last `seconds`."""
        peaks = self._peaks
        while peaks and peaks[-1][1] <= need:
            peaks.pop()
        peaks.append((now, need))
        while now - peaks[0][0] > seconds:
            peaks.popleft()
        return peaks[0][1]
