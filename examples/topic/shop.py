"""Each queue takes the keys that fit its pattern."""

from amqpmgr import Client, Message


def handle(message: Message) -> None:
    print(f"{message.queue} got {message.data}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        client.publish("order.paid.eu", "order 1", exchange="events")
        client.publish("order.paid.us", "order 2", exchange="events")
