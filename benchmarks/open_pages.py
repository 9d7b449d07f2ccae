"""How long a restart of 1,000 processes takes with no page open, and with 50 on the live stream."""

import shutil
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.managers import AMQPMGR, running

PROCESSES, PAGES, ROUNDS = 1000, 50, 5


def main() -> None:
    with running(AMQPMGR, f"{shutil.which('sleep')} 3600", PROCESSES) as run:
        command = run.status_argv[:-1]
        while len(run.daemon.children()) <= PROCESSES:
            time.sleep(0.5)
        time.sleep(3)
        link = subprocess.check_output([*command, "web", "--link"], text=True).strip()
        url, _, token = link.partition("login?token=")
        # curl stands in for browsers, which would be on other machines.
        page = ["curl", "-sfN", "-H", f"Authorization: Bearer {token}", f"{url}api/live?pieces"]
        times: dict[int, list[float]] = {0: [], PAGES: []}
        for pages in (0, PAGES) * ROUNDS:
            with ExitStack() as stack:
                clients = [subprocess.Popen(page, stdout=subprocess.DEVNULL) for _ in range(pages)]
                for client in clients:
                    stack.enter_context(client)
                    stack.callback(client.kill)
                time.sleep(3)
                began = time.perf_counter()
                subprocess.run([*command, "restart"], check=True, capture_output=True)
                times[pages].append(time.perf_counter() - began)
                assert all(client.poll() is None for client in clients), "a page was dropped"
        web = psutil.Process(int((Path(command[-1]).parent / "state/web.lock").read_text()))
        print(f"the web process holds {web.memory_info().rss / 2**20:.0f} MiB")
    for pages, taken in times.items():
        spread = f"{min(taken):.2f} to {max(taken):.2f}"
        print(f"{pages:3} pages: median {statistics.median(taken):.2f} s ({spread})")


if __name__ == "__main__":
    main()
