"""How long messages wait under bursty load, and how many processes it takes."""

import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

from amqpmgr import Client
from benchmarks.broker import Broker, private_broker
from benchmarks.managers import WORKERS, running, workers_of

MAXPROCS, TARGET_WAIT = 20, 10
# With the default scale_down_after, a burst must be rarer than once a minute for any saving.
BURSTS, PERIOD = (1500, 400, 1000), 150  # messages of 0.1 s on average, and seconds between bursts
TRICKLE = 2  # messages a second in between
SCALING = f"maxprocs = {MAXPROCS}\ntarget_wait = {TARGET_WAIT}\n"
_COMMAND = f"{sys.executable} -m benchmarks.consumers.timed"
CASES = {
    "worker": (WORKERS.config + SCALING, "benchmarks.consumers.timed:handle"),
    "command, plain AMQP": (WORKERS.config.replace("function =", "command =") + SCALING, _COMMAND),
}


def publish(client: Client, queue: str) -> None:
    chance, began = random.Random(1), time.monotonic()
    for second in range(PERIOD * len(BURSTS)):
        time.sleep(max(began + second - time.monotonic(), 0))
        count = BURSTS[second // PERIOD] if second % PERIOD == 10 else TRICKLE
        jobs = [f"{time.monotonic()} {chance.uniform(0.05, 0.15)}" for _ in range(count)]
        client.publish_many(queue, jobs)


def measure(broker: Broker, config: str, command: str, folder: str) -> str:
    queue, sizes = broker.new_queue(), []
    waits_file = Path(folder, queue)
    os.environ.update(BENCH_PREFETCH="1", BENCH_WAITS=str(waits_file))
    with running(WORKERS._replace(config=config), command, 1) as run, Client(broker.url) as client:
        (producer := threading.Thread(target=publish, args=(client, queue))).start()
        while producer.is_alive() or broker.queues.depth(queue).ready:
            sizes.append(len(workers_of(run)))
            time.sleep(0.25)
    waits = sorted(map(float, waits_file.read_text().split()))
    return (
        f"{len(waits)} messages; 95% waited under {waits[int(len(waits) * 0.95)]:.1f} s, at most "
        f"{waits[-1]:.1f} s; {sum(sizes) / len(sizes) / MAXPROCS:.0%} of the process-seconds of "
        f"{MAXPROCS}; peak {max(sizes)}"
    )


def main() -> None:
    with private_broker() as broker, tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            print(f"{name}: {measure(broker, *case, folder)}", flush=True)


if __name__ == "__main__":
    main()
