"""How long a flood of first retries takes to come through the delay ladder."""

import random
import sys
import time

import psutil

from amqpmgr import Client
from amqpmgr.brokers.rabbitmq import ladder
from amqpmgr.config.program import Program
from amqpmgr.message.failure import Failure, retry_delay
from benchmarks.broker import BODY, private_broker

MESSAGES = 50_000
_AT_ONCE = 250  # these share one wait, so that the ladder is the limit and the publisher is not


def broker_cpu_seconds() -> float:
    servers = psutil.Process().children(recursive=True)
    return sum(sum(process.cpu_times()[:2]) for process in servers)


def main(first_wait: float = 1.0) -> None:
    program, chance = Program(retries=1, retry_delay=first_wait), random.Random(1)
    failure = Failure(OSError(), 1, "")
    waits = [retry_delay(failure, program, False, chance) for _ in range(MESSAGES // _AT_ONCE)]
    with private_broker() as broker, Client(broker.url) as client:
        client.publish(broker.new_queue(), b"", delay=first_wait * 2)  # this declares the ladder
        queue, began, cpu_before = broker.new_queue(), time.monotonic(), broker_cpu_seconds()
        for wait in waits:
            client.publish_many(queue, [BODY] * _AT_ONCE, delay=wait)
        published = time.monotonic() - began
        while (ready := broker.queues.depth(queue).ready) < MESSAGES:
            assert time.monotonic() - began < 600, f"only {ready} came"
            time.sleep(0.1)
        seconds, cpu = time.monotonic() - began, broker_cpu_seconds() - cpu_before
    steps = sum(ladder.units(wait).bit_count() for wait in waits) / len(waits)
    print(f"{MESSAGES} waits from {first_wait:g} s, of {steps:.1f} steps on average")
    print(f"published in {published:.1f} s; all had come after {seconds:.1f} s")
    print(f"the broker used {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
