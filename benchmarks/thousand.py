"""A thousand idle children: the time to start them, the time for status, and the cost of idling."""

import resource
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.managers import AMQPMGR, CIRCUS, SUPERVISORD, Manager, cpu_seconds, running

CHILDREN = 1000
ROUNDS = 3
STATUS_CALLS = 7
IDLE_SECONDS = 20


class Figures(NamedTuple):
    start_s: float
    status_s: float
    memory_mib: float
    idle_cpu_percent: float


def measure(manager: Manager) -> Figures:
    with running(manager, f"{shutil.which('sleep')} 3600", CHILDREN) as run:
        daemon = run.daemon
        children = Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children")
        expected = CHILDREN + (manager is AMQPMGR)  # with its web process
        while len(children.read_bytes().split()) < expected:
            time.sleep(0.02)
        started = time.monotonic() - run.launched_at
        time.sleep(5)
        before = cpu_seconds(daemon.pid)
        time.sleep(IDLE_SECONDS)
        idle = (cpu_seconds(daemon.pid) - before) / IDLE_SECONDS * 100
        calls = []
        for _ in range(STATUS_CALLS):
            began = time.perf_counter()
            subprocess.run(run.status_argv, check=True, capture_output=True)
            calls.append(time.perf_counter() - began)
        # After the status calls, so that it includes what they leave behind.
        memory = daemon.memory_info().rss / 2**20
        for helper in (child for child in daemon.children() if child.name() != "sleep"):
            print(f"{manager.name}'s web process: {helper.memory_info().rss / 2**20:.0f} MiB")
    return Figures(started, statistics.median(calls), memory, idle)


def main() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(10_000, hard), hard))
    rounds: dict[str, list[Figures]] = {}
    for _ in range(ROUNDS):
        for manager in (AMQPMGR, SUPERVISORD, CIRCUS):
            rounds.setdefault(manager.name, []).append(measure(manager))
    medians = {
        name: Figures(*map(statistics.median, zip(*figures, strict=True)))
        for name, figures in rounds.items()
    }
    print(f"{'':12}", *(f"{name:>17}" for name in Figures._fields))
    for name, figures in medians.items():
        print(f"{name:12}", *(f"{figure:17.3f}" for figure in figures))
    ours, theirs = medians["amqpmgr"], medians["supervisord"]
    print(f"all started {theirs.start_s / ours.start_s:.1f} times sooner than under supervisord")
    print(f"status {theirs.status_s / ours.status_s:.1f} times quicker than supervisorctl")


if __name__ == "__main__":
    main()
