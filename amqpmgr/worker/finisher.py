"""Finishes the attempts that no thread waits for, such as the tasks on an event loop."""

import queue
import threading
from collections.abc import Callable

from amqpmgr.worker.pipeline import Attempt
from amqpmgr.worker.processor import Processor
from amqpmgr.worker.runtime import start_thread

_THREADS, _MOST_THREADS = 4, 1000


class Finisher:
    """Acks a plain success at once. An outcome that needs a server goes to a few threads.

    A thread that holds its message for a failing server does not count as one of those. The other
    outcomes may need a different server, and only their acks may end a broker's alarm.
    """

    def __init__(self, processor: Processor, on_finished: Callable[[Attempt, bool], None]) -> None:
        """`on_finished` also receives whether the ack can wait to be sent with others."""
        self._processor = processor
        self._on_finished = on_finished
        self._ended: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self._threads = 0
        self._lock = threading.Lock()
        processor.holder.on_hold = self._add_thread

    def on_end(self, attempt: Attempt) -> None:
        """Takes an attempt whose handler has ended. It never blocks."""
        if not self._processor.end(attempt):  # it was abandoned
            return
        if self._processor.needs_only_ack(attempt):
            self._on_finished(attempt, self._processor.finish(attempt))
            return
        self._ended.put(attempt)
        self._add_thread()

    def _threads_wanted(self) -> int:
        return min(_THREADS + len(self._processor.holder.reasons), _MOST_THREADS)

    def _add_thread(self) -> None:
        with self._lock:
            if self._threads < self._threads_wanted() and not self._ended.empty():
                self._threads += 1
                start_thread(self._finish)

    def _finish(self) -> None:
        while True:
            attempt = self._ended.get()
            self._on_finished(attempt, self._processor.finish(attempt))
            del attempt  # or its message would stay in memory until the next one
            with self._lock:
                if self._threads > self._threads_wanted():
                    self._threads -= 1
                    return
