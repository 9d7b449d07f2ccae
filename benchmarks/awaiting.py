"""`async def` handlers, 100 at once, beside aio-pika and FastStream; then 5,000 that all wait."""

import os
import statistics
import time

from benchmarks.broker import Broker, private_broker
from benchmarks.consuming import ROUNDS, Case, measure
from benchmarks.managers import running, workers_of, workers_with

AT_ONCE, WAITING = 100, 5000
_HANDLERS = "benchmarks.consumers.on_asyncio"

CASES = (
    Case("amqpmgr", AT_ONCE, 150_000, function=f"{_HANDLERS}:nothing", threads=AT_ONCE),
    Case("aio-pika", AT_ONCE, 40_000, f"python -m {_HANDLERS} aio-pika"),
    Case("FastStream", AT_ONCE, 25_000, f"python -m {_HANDLERS} faststream"),
    Case("amqpmgr, threads = 1", AT_ONCE, 100_000, function=f"{_HANDLERS}:nothing"),
)


def measure_waiting(broker: Broker) -> tuple[int, float]:
    """The worker's threads and MiB, once every handler has begun."""
    broker.fill(broker.new_queue(), WAITING)
    os.environ["BENCH_PREFETCH"] = str(WAITING)
    with running(workers_with(threads=WAITING), f"{_HANDLERS}:wait", 1) as run:
        while not (run.folder / "all-waiting").exists():
            time.sleep(0.05)
        (worker,) = workers_of(run)
        return worker.num_threads(), worker.memory_info().rss / 2**20


def main() -> None:
    with private_broker() as broker:
        rounds = [[measure(broker, case) for case in CASES] for _ in range(ROUNDS)]
        threads, memory = measure_waiting(broker)
    rates = {}
    for case, *figures in zip(CASES, *rounds, strict=True):
        rates[case.name], cpu = map(statistics.median, zip(*figures, strict=True))
        print(f"{case.name:22} {rates[case.name]:7.0f}/s {cpu:6.1f} µs")
    for peer in ("aio-pika", "FastStream"):
        print(f"{rates['amqpmgr'] / rates[peer]:.1f} times the rate of {peer}")
    print(f"{WAITING} waiting handlers take {threads} threads and {memory:.0f} MiB")


if __name__ == "__main__":
    main()
