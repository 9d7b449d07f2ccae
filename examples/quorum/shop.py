"""A replicated queue, and a message that succeeds at its second attempt."""

from amqpmgr import Client, Message, Retry


def handle(message: Message) -> None:
    if message.attempt == 1:
        raise Retry("the bank is busy")
    print(f"{message.queue} got {message.data} at attempt {message.attempt}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        client.publish("charges", "order 1")
