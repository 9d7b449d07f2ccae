"""How quickly the jobs page answers with a million records, on each store."""

import random
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from amqpmgr.config.loader import load
from amqpmgr.demo.servers import RedisServer
from amqpmgr.jobs.enqueuer import new_id
from amqpmgr.jobs.stores.base import open_store
from benchmarks.managers import AMQPMGR, running

RECORDS, TASKS = 1_000_000, 50
PAGES = ("jobs", "jobs?name=task_7", "jobs?state=FAILURE&period=day", "jobs?name=nothing")


def fill(config: str) -> None:
    chance, began = random.Random(1), time.time() - 5 * 86400
    with closing(open_store(load(config).destinations.store)) as store:
        for number in range(RECORDS):
            fields = {
                "name": f"shop.task_{chance.randrange(TASKS)}",
                "state": "FAILURE" if chance.random() < 0.01 else "SUCCESS",
                "updated": began + number * 0.4,
                "seconds": chance.random(),
                "arguments": f"[{number}],{{}}",
            }
            store.put(new_id(), fields, {})


def measure(sections: str) -> str:
    with running(AMQPMGR._replace(config=AMQPMGR.config + sections), "sleep 9999", 1) as run:
        *command, _ = run.status_argv
        fill(command[-1])
        link = subprocess.check_output([*command, "web", "--link"], text=True).strip()
        browser = build_opener(HTTPCookieProcessor(), ProxyHandler({}))
        root, figures = browser.open(link).url, []
        for page in PAGES:
            times = []
            for _ in range(9):
                began = time.monotonic()
                assert b"shop.task_7" in browser.open(root + page).read()
                times.append((time.monotonic() - began) * 1000)
            figures.append(f"{page} {statistics.median(times):.0f} ms")
    return "; ".join(figures)


def main() -> None:
    print("SQLite:", measure(""), flush=True)
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        print("Redis:", measure(f"[redis]\nport = {server.port}\n[jobs]\nstore = redis"))


if __name__ == "__main__":
    main()
