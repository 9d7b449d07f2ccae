"""How late delayed messages arrive, counted from just before each is published."""

import random
import sys
import threading
import time

import pika

from amqpmgr import Client
from benchmarks.broker import private_broker

MESSAGES = 10_000
LONGEST_DELAY = 20.0


def main(per_second: float = 50) -> None:
    chance, lateness, all_came = random.Random(1), [], threading.Event()

    def note(_channel, _method, _properties, due: bytes) -> None:
        lateness.append((time.monotonic() - float(due)) * 1000)
        if len(lateness) == MESSAGES:
            all_came.set()

    with (
        private_broker() as broker,
        Client(broker.url) as client,
        pika.Connection(pika.URLParameters(broker.url)) as connection,
    ):
        # The first use declares the ladder.
        client.publish(broker.new_queue(), b"", delay=LONGEST_DELAY)
        connection.channel().basic_consume(queue := broker.new_queue(), note, auto_ack=True)
        began = time.monotonic()
        for number in range(MESSAGES):
            time.sleep(max(began + number / per_second - time.monotonic(), 0))
            delay = chance.uniform(0.01, LONGEST_DELAY)
            client.publish(queue, str(time.monotonic() + delay), delay=delay)
        rate = MESSAGES / (time.monotonic() - began)
        assert all_came.wait(600), f"only {len(lateness)} came"
    lateness.sort()
    print(f"{MESSAGES} at {rate:.0f} a second; {sum(late < 0 for late in lateness)} early")
    for name, share in {"least": 0, "median": 0.5, "99%": 0.99, "most": 1}.items():
        print(f"{name:7} {lateness[round(share * (MESSAGES - 1))]:7.1f} ms late")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
