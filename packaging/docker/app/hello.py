from amqpmgr import Message


def handle(message: Message) -> None:
    """Returning acks the message. Raising moves it to the queue hello.dead."""
    print("received", message.data)
