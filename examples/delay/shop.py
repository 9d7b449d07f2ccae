"""A queue with a fixed delay, for any AMQP client, and a delay for one message."""

from amqpmgr import Client, Message


def handle(message: Message) -> None:
    print(f"{message.queue} got {message.data}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        client.publish("reminders_later", "after 2 s")
        client.publish("reminders", "after 0.5 s", delay=0.5)
