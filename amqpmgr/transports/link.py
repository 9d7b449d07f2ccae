"""Keeps a blocking connection alive in a thread, so that no server can hold up its owner."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Generic, TypeVar

from amqpmgr.transports.base import MAX_BATCH, MAX_WAITING
from amqpmgr.util.errors import ServerError, cause

T = TypeVar("T")

log = logging.getLogger(__name__)


class Link(Generic[T]):
    """Calls `step` with the connection again and again, and connects anew after a failure."""

    def __init__(
        self,
        purpose: str,
        connect: Callable[[], AbstractContextManager[T]],
        step: Callable[[T], None],
        retry_delay: float = 0.5,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self._purpose = purpose
        self._connect = connect
        self._step = step
        self._retry_delay = retry_delay
        self._on_failure = on_failure
        self._stopping = threading.Event()
        self.trouble: str | None = None  # why the last attempt failed, until one works
        self.trouble_since: float | None = None  # when the last run of failures began

    def start(self) -> None:
        threading.Thread(target=self._run, name=self._purpose, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                with self._connect() as connection:
                    while not self._stopping.is_set():
                        self._step(connection)
                        self._note_success()
            except Exception as error:  # whatever a client library raises, the link must go on
                self._note_failure(error)
                self._stopping.wait(self._retry_delay)

    def _note_success(self) -> None:
        if self.trouble:
            log.info("%s: the server is back", self._purpose)
        self.trouble = None

    def _note_failure(self, error: Exception) -> None:
        if not self.trouble and not self._stopping.is_set():
            is_foreseen = isinstance(error, ServerError)
            log.warning("%s: %s", self._purpose, cause(error), exc_info=not is_foreseen)
            self.trouble_since = time.time()
        self.trouble = cause(error)
        self._on_failure()


class Outbox(Generic[T]):
    """Hands items to a link's thread. It never blocks the sender: when full, it drops."""

    def __init__(self) -> None:
        self._items: queue.Queue[T] = queue.Queue(MAX_WAITING)

    def put(self, item: T) -> None:
        with suppress(queue.Full):
            self._items.put_nowait(item)

    def take(self, timeout: float) -> list[T]:
        items: list[T] = []
        with suppress(queue.Empty):
            items.append(self._items.get(timeout=timeout))
            while len(items) < MAX_BATCH:
                items.append(self._items.get_nowait())
        return items
