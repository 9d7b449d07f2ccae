"""The same function on a beanstalkd tube, and a job that is taken back."""

from amqpmgr import Client, Message


def handle(message: Message) -> None:
    print(f"{message.queue} got {message.data}")


if __name__ == "__main__":
    with Client.from_config("amqp.ini") as client:
        client.publish("thumbnails", "photo 1", ttr=30)
        job = client.publish("thumbnails", "photo 2", delay=3600)
        print("cancelled:", client.cancel("thumbnails", job))
