"""`publish_many` beside bare pipelined pika, both persistent and confirmed."""

import statistics
import time
from collections import defaultdict
from itertools import repeat

from amqpmgr import Client
from benchmarks.broker import BODY, private_broker

ROUNDS = 5
MESSAGES = 50_000


def main() -> None:
    rates = defaultdict(list)
    with private_broker() as broker, Client(broker.url) as client:
        ways = {
            "bare pika": lambda queue: broker.fill(queue, MESSAGES),
            "from a list": lambda queue: client.publish_many(queue, [BODY] * MESSAGES),
            "from an iterator": lambda queue: client.publish_many(queue, repeat(BODY, MESSAGES)),
        }
        for _ in range(ROUNDS):
            for name, publish in ways.items():
                queue, began = broker.new_queue(), time.monotonic()
                publish(queue)
                rates[name].append(MESSAGES / (time.monotonic() - began))
                assert broker.queues.request("queue_delete", queue).message_count == MESSAGES
    medians = {name: statistics.median(figures) for name, figures in rates.items()}
    for name, rate in medians.items():
        print(f"{name:17} {rate:6.0f}/s, {rate / medians['bare pika']:.0%} of bare pika")


if __name__ == "__main__":
    main()
