"""What the function returns is the reply."""

from amqpmgr import Client, Message


def handle(message: Message) -> int:
    return message.data["sku"] * 100


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        print(client.call("prices", {"sku": 7}, timeout=3))
        print(client.call_many("prices", [{"sku": 1}, {"sku": 2}], timeout=3))
