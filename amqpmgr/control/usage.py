"""Measures the CPU and memory of processes, in the web process if it can, to spare the daemon."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from amqpmgr.util import procfs

_INTERVAL = 2.0
_PROCESSES_PER_SECOND = 100  # with more than that, each is read less often


class ProcessLoad(NamedTuple):
    cpu: int | None  # in percent of a core; known from the second reading on
    memory: int


class UsageMeter:
    def __init__(self) -> None:
        self._samples: dict[int, tuple[float, float, ProcessLoad]] = {}  # when, CPU seconds, usage

    def add_to(self, processes: list[dict[str, Any]]) -> None:
        usages = self._read([process["pid"] for process in processes if process["pid"]])
        for process in processes:
            usage = usages.get(process["pid"])
            process["cpu"], process["memory"] = usage or (None, None)

    def _read(self, pids: Collection[int]) -> dict[int, ProcessLoad]:
        now, interval = time.monotonic(), max(_INTERVAL, len(pids) / _PROCESSES_PER_SECOND)
        samples = {}
        for pid in pids:
            last = self._samples.get(pid)
            if last and now - last[0] < interval:
                samples[pid] = last
                continue
            seconds, memory = procfs.usage(pid)
            cpu = round(max(seconds - last[1], 0) / (now - last[0]) * 100) if last else None
            samples[pid] = now, seconds, ProcessLoad(cpu, memory >> 20 << 20)
        self._samples = samples
        return {pid: usage for pid, (_, _, usage) in samples.items()}
