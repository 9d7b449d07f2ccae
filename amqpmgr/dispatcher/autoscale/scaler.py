"""Decides the size of one pool from its readings alone, so it can be tested with no clock."""

from collections import deque
from math import ceil
from typing import NamedTuple

from amqpmgr.config.program import Program
from amqpmgr.dispatcher.autoscale.growth import GrowthPolicy
from amqpmgr.dispatcher.autoscale.sampler import Sample

_BUSY_SHARE = 0.8  # what it shrinks to, which leaves room for uneven arrivals
_LOAD_SECONDS = 10.0
_STEP_SECONDS = 5.0  # between two steps down
_MOST_PATIENCE = 8
_SLIGHT_BACKLOG = 10  # for each process


class ScaleDecision(NamedTuple):
    size: int
    need: int  # what it would have with no steps and no waiting
    reason: str = ""
    obstacle: str | None = None  # why it does not grow to its need


class Scaler:
    def __init__(self) -> None:
        self._growth = GrowthPolicy()
        self._loads: deque[Sample] = deque()
        self._peaks: deque[tuple[float, int]] = deque()  # when each falling level was last needed
        self._shrink: Sample | None = None  # of the last step down, while it may be regretted
        self._patience = 1  # doubles with each that is
        self._regretted_at = 0.0
        self._too_few = 0  # halfway down the step that was last regretted

    def pause(self) -> None:
        """What came before a gap in the readings says nothing of what follows it."""
        self._growth.forget_backlog()
        self._loads.clear()
        self._peaks.clear()

    def decide(self, program: Program, now: Sample) -> ScaleDecision:
        least, most = program.bounds or (now.size, now.size)
        for_load = max(self._need_for_load(now, program.scale_down_after), least)
        for_backlog = self._growth.need(now, program.target_wait)
        need = min(max(for_backlog or for_load, least), most)
        on_trial = max(2 * program.target_wait, program.scale_down_after)
        has_stood = self._shrink and now.time - self._shrink.time > on_trial
        is_long_ago = now.time - self._regretted_at > 2 * _MOST_PATIENCE * program.scale_down_after
        if has_stood or (self._patience > 1 and is_long_ago):
            self._shrink, self._patience = None, 1
        if is_long_ago:
            self._too_few = 0
        if for_backlog:
            return self._grown(now, need)
        calm = program.scale_down_after * self._patience
        peak = self._peak(now.time, need if self._peaks else now.size, calm)
        if peak >= now.size or now.ready:
            return ScaleDecision(now.size, min(need, now.size))
        return self._shrunk(now, need, peak, calm)

    def _grown(self, now: Sample, need: int) -> ScaleDecision:
        size = max(min(need, self._growth.limit), now.size)
        self._peaks = deque([(now.time, size)])
        if size > now.size and (shrink := self._shrink):
            self._shrink = None
            self._judge(shrink, now)
        if obstacle := self._growth.obstacle if need > size else None:
            need = size
        return ScaleDecision(size, need, self._growth.reason, obstacle)

    def _judge(self, shrink: Sample, now: Sample) -> None:
        """A step down is regretted if the backlog came of it, and not of a new burst."""
        seconds, few = now.time - shrink.time, min(shrink.size, 2 * now.size + 1)
        is_slight = now.ready <= few * max(self._growth.rate * seconds, _SLIGHT_BACKLOG)
        self._patience = min(self._patience * 2, _MOST_PATIENCE) if is_slight else 1
        self._regretted_at = now.time
        self._too_few = (shrink.size + now.size - 1) // 2 if is_slight else 0

    def _shrunk(self, now: Sample, need: int, peak: int, calm: float) -> ScaleDecision:
        if self._shrink and now.time - self._shrink.time < min(_STEP_SECONDS, calm):
            return ScaleDecision(now.size, need)
        if now.load is None:  # busy and idle look alike, so only trying tells if fewer would do
            size, reason = max(peak, now.size // 2, self._too_few + 1), "no backlog"
            if size >= now.size:
                return ScaleDecision(now.size, need)
        else:
            size, reason = peak, f"no more than {peak} needed" if peak else "idle"
        self._shrink = now
        return ScaleDecision(size, need, f"{reason} for {calm:g} s")

    def _need_for_load(self, now: Sample, longest: float) -> int:
        if now.load is None:
            self._loads.clear()
            return 1  # it may be running a message
        loads = self._loads
        loads.append(now)
        while now.time - loads[0].time > min(_LOAD_SECONDS, longest):
            loads.popleft()
        load = sum(sample.load or 0 for sample in loads) / len(loads)
        if any(sample.done for sample in loads):
            return max(ceil(load / _BUSY_SHARE), 1)
        return ceil(load)

    def _peak(self, now: float, need: int, seconds: float) -> int:
        peaks = self._peaks
        while peaks and (peaks[-1][1] <= need):
            peaks.pop()
        peaks.append((now, need))
        while now - peaks[0][0] > seconds:
            peaks.popleft()
        return peaks[0][1]
