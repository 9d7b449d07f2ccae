"""Two copies share the work, and the messages of one account stay in order."""

from amqpmgr import Client, Message


def handle(message: Message) -> None:
    print(f"{message.queue} got {message.data}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        entries = ["a opens", "d opens", "a pays", "d pays"]
        client.publish_many("ledger", entries, key=lambda entry: entry.split()[0])
