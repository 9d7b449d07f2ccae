"""The CPU and memory of processes. The web process reads its own node's, to spare the daemon."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from amqpmgr.util import procfs

_INTERVAL = 2.0
_PROCESSES_PER_SECOND = 100  # with more than that, each is read less often


class Load(NamedTuple):
    cpu: int | None  # in percent of a core; known from the second reading on
    memory: int


class UsageMeter:
    def __init__(self) -> None:
        self._readings: dict[int, tuple[float, float, Load]] = {}

    def add_to(self, processes: list[dict[str, Any]]) -> None:
        loads = self._read([process["pid"] for process in processes if process["pid"]])
        for process in processes:
            load = loads.get(process["pid"])
            process |= load._asdict() if load else dict.fromkeys(Load._fields)

    def _read(self, pids: Collection[int]) -> dict[int, Load]:
        now, interval = time.monotonic(), max(_INTERVAL, len(pids) / _PROCESSES_PER_SECOND)
        readings = {}
        for pid in pids:
            last = self._readings.get(pid)
            if last and now - last[0] < interval:
                readings[pid] = last
                continue
            seconds, memory = procfs.usage(pid)
            cpu = round(max(seconds - last[1], 0) / (now - last[0]) * 100) if last else None
            readings[pid] = now, seconds, Load(cpu, memory >> 20 << 20)
        self._readings = readings
        return {pid: load for pid, (_, _, load) in readings.items()}
