"""The routing key names the queue. A mistyped key lands in payments_AE."""

from amqpmgr import Client, Message


def handle(message: Message) -> None:
    print(f"{message.queue} got {message.data}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        client.publish("paid", "order 1", exchange="billing")
        client.publish("payed", "order 2", exchange="billing")
