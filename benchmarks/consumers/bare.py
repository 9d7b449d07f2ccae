"""The least that pika needs: a SelectConnection that acks each message."""

import pika

from benchmarks.consumers import PREFETCH, QUEUE, URL


def consume(channel) -> None:
    channel.basic_qos(prefetch_count=PREFETCH)
    channel.basic_consume(QUEUE, lambda _, method, *rest: channel.basic_ack(method.delivery_tag))


def main() -> None:
    pika.SelectConnection(
        pika.URLParameters(URL), lambda connection: connection.channel(on_open_callback=consume)
    ).ioloop.start()


if __name__ == "__main__":
    main()
