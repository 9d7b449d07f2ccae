"""Of the messages that wait, the highest priority goes first."""

import time

from amqpmgr import Client, Message


def handle(message: Message) -> None:
    time.sleep(0.5)
    print(f"{message.queue} got {message.data}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        client.publish_many("mail", ["newsletter 1", "newsletter 2", "newsletter 3"])
        client.publish("mail", "password reset", priority=9)
