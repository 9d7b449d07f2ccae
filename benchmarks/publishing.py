"""`publish_many` beside bare pipelined pika, both persistent and confirmed."""

import statistics
import time
from collections import defaultdict
from itertools import product, repeat

import pika

from amqpmgr import Client
from benchmarks.broker import BODY, TEN_HEADERS, private_broker

ROUNDS = 5
MESSAGES = 50_000


def main() -> None:
    rates, cpu = defaultdict(list), defaultdict(list)
    with private_broker() as broker, Client(broker.url) as client:
        ways = {
            "bare pika": lambda queue, table: broker.fill(
                queue, MESSAGES, BODY, pika.BasicProperties(delivery_mode=2, headers=table)
            ),
            "from a list": lambda queue, table: client.publish_many(
                queue, [BODY] * MESSAGES, headers=table
            ),
            "from an iterator": lambda queue, table: client.publish_many(
                queue, repeat(BODY, MESSAGES), headers=table
            ),
        }
        for _, table, name in product(range(ROUNDS), (None, TEN_HEADERS), ways):
            key, queue = (name, len(table or ())), broker.new_queue()
            began, cpu_before = time.monotonic(), time.process_time()
            ways[name](queue, table)
            rates[key].append(MESSAGES / (time.monotonic() - began))
            cpu[key].append((time.process_time() - cpu_before) / MESSAGES * 1e6)
            assert broker.queues.request("queue_delete", queue).message_count == MESSAGES
    medians = {key: statistics.median(figures) for key, figures in rates.items()}
    for (name, count), rate in medians.items():
        cost, share = statistics.median(cpu[name, count]), rate / medians["bare pika", count]
        print(f"{name:17} {count:2} headers {rate:6.0f}/s {cost:5.1f} µs, {share:.0%} of bare pika")


if __name__ == "__main__":
    main()
