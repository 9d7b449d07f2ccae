"""A transport on a beanstalkd tube."""

from collections.abc import Sequence
from contextlib import suppress

import greenstalk

from amqpmgr.brokers.beanstalk.connection import MAX_JOB_SIZE, BeanstalkConnection
from amqpmgr.config.servers import Beanstalk
from amqpmgr.transports.base import MAX_BATCH, MAX_WAITING, TIMEOUT, Transport
from amqpmgr.util.errors import ServerError


class BeanstalkTransport(Transport):
    def __init__(self, server: Beanstalk, queue: str) -> None:
        self._tube = queue
        self._tubes = BeanstalkConnection(server, TIMEOUT)
        try:
            self._tubes.watch([queue])
        except ServerError:
            self.close()
            raise

    def send(self, items: Sequence[bytes]) -> None:
        if any(len(item) > MAX_JOB_SIZE for item in items):
            raise ServerError(f"{self._tubes.server} takes jobs of at most {MAX_JOB_SIZE} bytes")
        room = max(MAX_WAITING - self._tubes.depth(self._tube).ready, 0)
        with self._tubes.talking(self._tube) as client:
            for item in items[:room]:
                client.put(item)

    def receive(self, wait: bool) -> list[bytes]:
        items: list[bytes] = []
        with self._tubes.talking() as client, suppress(greenstalk.TimedOutError):
            while len(items) < MAX_BATCH:
                job = client.reserve(timeout=int(wait and not items))
                client.delete(job)
                items.append(job.body)
        return items

    def close(self) -> None:
        self._tubes.close()
