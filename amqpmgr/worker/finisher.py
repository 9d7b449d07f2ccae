"""Finishes the attempts that no thread waits for, such as the tasks on an event loop."""

import queue
from collections.abc import Callable

from amqpmgr.worker.pipeline import Attempt
from amqpmgr.worker.processor import Processor
from amqpmgr.worker.runtime import start_thread

_THREADS = 4


class Finisher:
    """Acks a plain success at once. An outcome that needs a server goes to a few threads."""

    def __init__(self, processor: Processor, on_finished: Callable[[Attempt, bool], None]) -> None:
        """`on_finished` also receives whether the ack can wait to be sent with others."""
        self._processor = processor
        self._on_finished = on_finished
        self._ended: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self._threads = 0

    def on_end(self, attempt: Attempt) -> None:
        """Takes an attempt whose handler has ended. It never blocks."""
        if not self._processor.end(attempt):  # it was abandoned
            return
        if self._processor.needs_only_ack(attempt):
            self._on_finished(attempt, self._processor.finish(attempt))
            return
        self._ended.put(attempt)
        if self._threads < _THREADS:
            self._threads += 1
            start_thread(self._finish)

    def _finish(self) -> None:
        while True:
            attempt = self._ended.get()
            self._on_finished(attempt, self._processor.finish(attempt))
            del attempt  # or its message would stay in memory until the next one
