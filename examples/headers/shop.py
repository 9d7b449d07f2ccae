"""Headers choose the queue."""

from amqpmgr import Client, Message


def handle(message: Message) -> None:
    print(f"{message.queue} got {message.data}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        for kind in ("pdf", "csv"):
            client.publish("", kind, exchange="reports", headers={"region": "eu", "format": kind})
