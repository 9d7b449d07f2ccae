"""What each operation costs at the usual size, and at ten times that."""

import os
import resource
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.managers import AMQPMGR, cpu_seconds, running

PROGRAMS, EACH, IDLE_SECONDS = (100, 1000), 5, 20


def measure(programs: int) -> dict[str, float]:
    head, _, section = AMQPMGR.config.partition("[consumer:child]")
    config = head + "".join(f"[consumer:p{n}]\nqueueName = q{n}{section}" for n in range(programs))
    with running(AMQPMGR._replace(config=config), "sleep 3600", EACH) as run:
        pid, (*command, _) = run.daemon.pid, run.status_argv

        def timed(*words: str) -> float:
            began = time.monotonic()
            subprocess.run([*command, *words], check=True, capture_output=True)
            return time.monotonic() - began

        children = Path(f"/proc/{pid}/task/{pid}/children")
        while len(children.read_bytes().split()) <= programs * EACH:
            time.sleep(0.05)
        figures = {"start, s": time.monotonic() - run.launched_at}
        time.sleep(5)
        before = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        figures["idle CPU, %"] = (cpu_seconds(pid) - before) / IDLE_SECONDS * 100
        for name in ("check", "status", "reload", "restart"):
            figures[f"{name}, s"] = timed(name)
        figures["memory, MiB"] = run.daemon.memory_info().rss / 2**20
        figures["stop all, s"] = timed("stop", "all")
    figures["bare loop, s"] = bare_start(programs * EACH)
    return figures


def bare_start(count: int) -> float:
    """The least that a manager can do: spawn each child, and hold its output and a pidfd."""
    with ExitStack() as stack:
        began = time.monotonic()
        for _ in range(count):
            child = subprocess.Popen(
                ["sleep", "3600"], stdout=subprocess.PIPE, start_new_session=True
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            stack.callback(os.close, os.pidfd_open(child.pid))
        return time.monotonic() - began


def main() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    small, large = map(measure, PROGRAMS)
    for name in small:
        print(f"{name:12} {small[name]:7.2f} {large[name]:7.2f}  x{large[name] / small[name]:.1f}")


if __name__ == "__main__":
    main()
