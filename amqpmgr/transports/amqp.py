"""A transport on a RabbitMQ queue."""

import time
from collections.abc import Sequence
from dataclasses import replace

from amqpmgr.brokers.rabbitmq.connection import Connection
from amqpmgr.brokers.rabbitmq.publisher import Envelope, Publisher
from amqpmgr.config.servers import Amqp
from amqpmgr.transports.base import EXPIRY_SECONDS, MAX_WAITING, TIMEOUT, Transport
from amqpmgr.util.errors import ServerError

_ARGUMENTS = {
    "x-queue-type": "classic",
    "x-expires": EXPIRY_SECONDS * 1000,
    "x-max-length": MAX_WAITING,
}
_HEARTBEAT = 10


class AmqpTransport(Transport):
    def __init__(self, server: Amqp, queue: str) -> None:
        self._queue = queue
        self._received: list[bytes] = []
        self._is_consuming = False
        self._connection = Connection(replace(server, heartbeat=_HEARTBEAT), queue, TIMEOUT)
        try:
            self._channel = channel = self._connection.channel()
            # Durable only because RabbitMQ 4.3 refuses a shared queue that is not.
            channel.request("queue_declare", queue, durable=True, arguments=_ARGUMENTS)
            self._publisher = Publisher(self._connection, TIMEOUT)
        except ServerError:
            self.close()
            raise

    def send(self, items: Sequence[bytes]) -> None:
        for item in items:
            self._publisher.publish(Envelope.plain(self._queue, item))
        self._publisher.confirm_all()

    def receive(self, wait: bool) -> list[bytes]:
        channel = self._channel
        if not self._is_consuming:
            channel.listen(self._queue, lambda _, body: self._received.append(body))
            self._is_consuming = True
        deadline = time.monotonic() + (1 if wait else 0)
        self._connection.poll(0)
        while not self._received and (left := deadline - time.monotonic()) > 0:
            self._connection.poll(left)
        if not channel.is_listening:
            raise ServerError(f"queue {self._queue} was deleted from {self._connection}")
        received, self._received = self._received, []
        return received

    def close(self) -> None:
        self._connection.close()
