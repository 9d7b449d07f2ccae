"""How soon a killed child is replaced: from SIGKILL until its replacement runs its first line."""

import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.managers import AMQPMGR, SUPERVISORD, running

ROUNDS = 20


def main() -> None:
    chance = random.Random(1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        child = folder / "child"
        child.write_text('#!/bin/sh\necho $$ > "$1"\nexec sleep 600\n')
        child.chmod(0o755)
        arrivals, pids = {}, {}
        for manager in (AMQPMGR, SUPERVISORD):
            os.mkfifo(fifo := folder / manager.name)
            arrivals[manager.name] = stack.enter_context(open(fifo, "r+b", buffering=0))
            stack.enter_context(running(manager, f"{child} {fifo}", 1))
            pids[manager.name] = int(arrivals[manager.name].read(20))
        times: dict[str, list[float]] = {name: [] for name in pids}
        for _ in range(ROUNDS):
            for name in pids:
                # Past startsecs, and at a random point of any polling interval.
                time.sleep(2 + chance.random())
                began = time.perf_counter()
                os.kill(pids[name], signal.SIGKILL)
                pids[name] = int(arrivals[name].read(20))
                times[name].append((time.perf_counter() - began) * 1000)
    for name, taken in times.items():
        print(f"{name:12} median {statistics.median(taken):7.1f} ms, worst {max(taken):7.1f} ms")
    ours, theirs = map(statistics.median, times.values())
    print(f"amqpmgr replaces a killed child {theirs / ours:.0f} times sooner")


if __name__ == "__main__":
    main()
