"""A transport on a beanstalkd tube."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import greenstalk

from amqpmgr.config.servers import Beanstalk
from amqpmgr.errors import ServerError, cause
from amqpmgr.transports.base import MAX_BATCH, MAX_WAITING, TIMEOUT, Transport

# beanstalkd accepts two bytes more, and then cannot replay its binlog past that job.
MAX_JOB_SIZE = 65_533


class BeanstalkTransport(Transport):
    def __init__(self, server: Beanstalk, queue: str) -> None:
        self._server = server
        self._tube = queue
        with self._talking(), ExitStack() as on_failure:
            # greenstalk sets no timeout on a socket of its own.
            connection = on_failure.enter_context(socket.create_connection(server.address, TIMEOUT))
            self._client = greenstalk.Client(connection, encoding=None, use=queue, watch=queue)
            on_failure.pop_all()

    def send(self, items: Sequence[bytes]) -> None:
        if any(len(item) > MAX_JOB_SIZE for item in items):
            raise ServerError(f"{self._server} takes jobs of at most {MAX_JOB_SIZE} bytes")
        with self._talking():
            waiting = self._client.stats_tube(self._tube)["current-jobs-ready"]
            for item in items[: max(MAX_WAITING - waiting, 0)]:
                self._client.put(item)

    def receive(self, wait: bool) -> list[bytes]:
        items: list[bytes] = []
        with self._talking(), suppress(greenstalk.TimedOutError):
            while len(items) < MAX_BATCH:
                job = self._client.reserve(timeout=int(wait and not items))
                self._client.delete(job)
                items.append(job.body)
        return items

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        # greenstalk asserts on a reply that is not beanstalkd's.
        except (OSError, greenstalk.Error, AssertionError, ValueError) as error:
            raise ServerError(f"cannot use {self._server}: {cause(error)[:100]}") from None
