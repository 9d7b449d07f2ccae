"""Asks the broker how deep queues are, on a connection that never publishes.

In a memory alarm, a connection that has published would hang on every request.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from amqpmgr.config.servers import Amqp
from amqpmgr.transports.link import Link, Outbox

if TYPE_CHECKING:
    from amqpmgr.messaging.connection import Connection
    from amqpmgr.messaging.queues import Depth, Queues

_TIMEOUT = 2.0
_HEARTBEAT = 10


class QueueWatcher:
    """Connects when it is first asked, so a config that needs no broker never contacts one."""

    def __init__(self, broker: Amqp) -> None:
        self._broker = replace(broker, heartbeat=_HEARTBEAT)
        self._loop = asyncio.get_running_loop()
        self._requests: Outbox[tuple[set[str], asyncio.Event]] = Outbox()
        self._link: Link[tuple[Connection, Queues]] | None = None
        self._depths: dict[str, Depth | None] = {}

    @property
    def trouble(self) -> str | None:
        return self._link.trouble if self._link else None

    def start(self) -> None:
        if not self._link:
            self._link = Link("queue figures", self._connect, self._answer)
            self._link.start()

    def stop(self) -> None:
        if self._link:
            self._link.stop()

    async def refresh(self, names: Iterable[str], timeout: float = _TIMEOUT) -> bool:
        """Whether fresh figures came in time."""
        self.start()
        answered = asyncio.Event()
        if not self.trouble:
            self._requests.put((set(names), answered))
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), timeout)
        return answered.is_set()

    def is_missing(self, name: str) -> bool:
        return not self.trouble and name in self._depths and not self._depths[name]

    def depth(self, name: str) -> "Depth | None":
        return None if self.trouble else self._depths.get(name)

    @contextmanager
    def _connect(self) -> Iterator[tuple["Connection", "Queues"]]:
        from amqpmgr.messaging.connection import Connection
        from amqpmgr.messaging.queues import Queues

        self._depths = {}
        with Connection(self._broker, "amqpmgr queue figures", _TIMEOUT) as connection:
            yield connection, Queues(connection)

    def _answer(self, opened: tuple["Connection", "Queues"]) -> None:
        from amqpmgr.messaging.connection import RefusedError

        connection, queues = opened
        requests = self._requests.take(timeout=0 if self.trouble else 1)
        connection.poll(0)
        for name in set().union(*(names for names, _ in requests)):
            try:
                self._depths[name] = queues.depth(name)
            except RefusedError:  # somebody's exclusive queue, or one that we may not see
                self._depths.pop(name, None)
        for _, answered in requests:
            self._loop.call_soon_threadsafe(answered.set)
