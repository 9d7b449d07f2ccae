"""A transport on a beanstalkd tube."""

from collections.abc import Sequence

from amqpmgr.brokers.beanstalk.connection import MAX_JOB_SIZE, BeanstalkConnection
from amqpmgr.config.servers import Beanstalk
from amqpmgr.transports.base import MAX_BATCH, MAX_WAITING, TIMEOUT, Transport
from amqpmgr.util.errors import ServerError


class BeanstalkTransport(Transport):
    def __init__(self, server: Beanstalk, queue: str) -> None:
        self._tube = queue
        self._connection = BeanstalkConnection(server, TIMEOUT)
        try:
            self._connection.watch([queue])
        except ServerError:
            self.close()
            raise

    def send(self, items: Sequence[bytes]) -> None:
        if any(len(item) > MAX_JOB_SIZE for item in items):
            server = self._connection.server
            raise ServerError(f"{server} takes jobs of at most {MAX_JOB_SIZE} bytes")
        room = max(MAX_WAITING - self._connection.depth(self._tube).ready, 0)
        for item in items[:room]:
            self._connection.put(self._tube, item)

    def receive(self, wait: bool) -> list[bytes]:
        items: list[bytes] = []
        while len(items) < MAX_BATCH:
            if (body := self._connection.take(timeout=1 if wait and not items else 0)) is None:
                break
            items.append(body)
        return items

    def close(self) -> None:
        self._connection.close()
