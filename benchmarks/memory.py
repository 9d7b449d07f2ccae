"""The memory of twenty workers, and of one worker and one client over a million messages."""

import os
import signal
import sys
import time
from itertools import repeat

import psutil

from amqpmgr import Client
from benchmarks.broker import Broker, private_broker
from benchmarks.managers import SUPERVISORD, WORKERS, Manager, running, workers_of

PROCESSES = 20
STEP, STEPS = 100_000, 10
APPLICATION = "benchmarks.consumers.application"


def collected_mib(broker: Broker, manager: Manager, command: str) -> float:
    """Proportional set size, which counts each shared page once."""
    queue = broker.new_queue()
    with running(manager, command, PROCESSES) as run:
        while broker.queues.depth(queue).consumers < PROCESSES:
            time.sleep(0.1)
        broker.fill(queue, 100 * PROCESSES)
        await_empty(broker, queue)
        for process in workers_of(run):
            process.send_signal(signal.SIGUSR1)
        time.sleep(5)
        return sum(process.memory_full_info().pss for process in workers_of(run)) / 2**20


def await_empty(broker: Broker, queue: str) -> None:
    while broker.queues.depth(queue).ready:
        time.sleep(0.1)


def main() -> None:
    preloaded = WORKERS._replace(config=f"{WORKERS.config}preload = yes")
    with private_broker() as broker:
        theirs = collected_mib(broker, SUPERVISORD, f"{sys.executable} -m {APPLICATION}")
        ours = collected_mib(broker, preloaded, f"{APPLICATION}:handle")
        print(f"preloaded {ours:.0f} MiB, under supervisord {theirs:.0f} MiB: {ours / theirs:.0%}")
        queue, os.environ["BENCH_PREFETCH"] = broker.new_queue(), "100"
        with running(WORKERS, "benchmarks.consumers:nothing", 1) as run, Client(broker.url) as sent:
            print(f"{'messages':>9} {'client':>7} {'daemon':>7} {'worker':>7}  (MiB)")
            for step in range(1, STEPS + 1):
                sent.publish_many(queue, repeat({"id": 1}, STEP))
                await_empty(broker, queue)
                processes = (psutil.Process(), run.daemon, *workers_of(run))
                sizes = (f"{process.memory_info().rss / 2**20:7.2f}" for process in processes)
                print(f"{step * STEP:9}", *sizes)


if __name__ == "__main__":
    main()
