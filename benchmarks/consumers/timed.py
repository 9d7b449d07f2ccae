"""Notes how long each message waited, then works for as long as it says."""

import os
import signal
import time

import pika


def work(body: bytes) -> None:
    published, seconds = map(float, body.split())
    with open(os.environ["BENCH_WAITS"], "a") as file:
        print(time.monotonic() - published, file=file)
    time.sleep(seconds)


def handle(message) -> None:
    work(message.body)


def main() -> None:
    """The same as a command that knows nothing of amqpmgr."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def take(channel, method, _properties, body) -> None:
        work(body)
        channel.basic_ack(method.delivery_tag)

    with pika.Connection(pika.URLParameters(os.environ["BENCH_URL"])) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=1)
        channel.basic_consume(os.environ["BENCH_QUEUE"], take)
        signal.sigwait([signal.SIGTERM])


if __name__ == "__main__":
    main()
