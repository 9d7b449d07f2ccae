"""Measures the CPU and memory of processes, in the web process if it can, to spare the daemon."""

import time
from typing import Any, NamedTuple

from amqpmgr.util import procfs

_INTERVAL = 2.0
_PROCESSES_PER_SECOND = 100  # with more than that, each is read less often


class _Sample(NamedTuple):
    taken_at: float
    cpu_seconds: float
    cpu: int | None  # in percent of a core; known from the second reading on
    memory: int


class UsageMeter:
    def __init__(self) -> None:
        self._samples: dict[int, _Sample] = {}

    def add_to(self, processes: list[dict[str, Any]]) -> None:
        pids = [process["pid"] for process in processes if process["pid"]]
        now, interval = time.monotonic(), max(_INTERVAL, len(pids) / _PROCESSES_PER_SECOND)
        self._samples = samples = {pid: self._sample(pid, now, interval) for pid in pids}
        for process in processes:
            sample = samples.get(process["pid"])
            process["cpu"] = sample.cpu if sample else None
            process["memory"] = sample.memory if sample else None

    def _sample(self, pid: int, now: float, interval: float) -> _Sample:
        last, cpu = self._samples.get(pid), None
        if last and now - last.taken_at < interval:
            return last
        seconds, memory = procfs.usage(pid)
        if last:
            cpu = round(max(seconds - last.cpu_seconds, 0) / (now - last.taken_at) * 100)
        return _Sample(now, seconds, cpu, memory >> 20 << 20)
