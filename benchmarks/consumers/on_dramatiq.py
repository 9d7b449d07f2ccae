import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.consumers import QUEUE, URL

dramatiq.set_broker(RabbitmqBroker(url=URL, confirm_delivery=True))


@dramatiq.actor(queue_name=QUEUE)
def nothing(number: int) -> None:
    pass


if __name__ == "__main__":
    nothing.send(1)
