"""The event loop on which a worker's coroutines run. They share it, and so can share connections.

With `threads = 1` the main thread runs the loop, so a coroutine can use what the application made
at import. With more, the loop has a thread of its own. Either way the broker's connection is served
by other threads, and survives a coroutine that blocks the loop.
"""

import asyncio
import contextvars
import queue
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from amqpmgr.util.procfs import Stat
from amqpmgr.worker.handlers.descendants import Descendants, started_here, track_subprocesses
from amqpmgr.worker.pipeline import Attempt
from amqpmgr.worker.runtime import start_thread

T = TypeVar("T")
OnEnd = Callable[[Attempt], None]


class MainThreadLoop:
    """Runs one coroutine at a time, and its background tasks in between."""

    def __init__(self, descendants: Descendants) -> None:
        self._descendants = descendants
        # Each message enters and leaves the loop, which takes uvloop four times as long.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._actions: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        start_thread(self._wait_beside_loop)

    def run(self, work: Awaitable[object], attempt: Attempt) -> None:
        """Sets the attempt's result or its error."""
        self._loop.run_until_complete(_await(work, attempt, self._descendants))

    def run_during(self, action: Callable[[], T]) -> T:
        """Runs the loop while another thread does the action, which must not raise."""
        loop = self._loop
        if threading.current_thread() is not threading.main_thread():
            return action()
        results: list[T] = []

        def end(result: T) -> None:
            results.append(result)
            loop.stop()

        self._actions.put(lambda: loop.call_soon_threadsafe(end, action()))
        while not results:  # the application may stop it too
            loop.run_forever()
        return results[0]

    def _wait_beside_loop(self) -> None:
        while True:
            self._actions.get()()


class SharedLoop:
    """Runs any number of coroutines as tasks. Its methods are for any other thread."""

    def __init__(self, descendants: Descendants) -> None:
        self._descendants = descendants
        self._loop = _fastest_loop()
        self._new: deque[Callable[[], None]] = deque()
        self._is_woken = False
        self._tasks: set[asyncio.Task[None]] = set()  # the loop keeps only weak references
        track_subprocesses(self._loop)
        self._thread = start_thread(self._event_loop).ident or 0

    def run(self, work: Awaitable[object], attempt: Attempt) -> None:
        """Sets the attempt's result or its error."""
        ended: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self.start(work, attempt, ended.put)
        ended.get()

    def start(self, work: Awaitable[object], attempt: Attempt, on_end: OnEnd) -> None:
        """Like `run`, but returns at once. The loop calls `on_end`, which must not block."""
        attempt.thread = self._thread
        context = contextvars.copy_context()
        self._new.append(partial(context.run, self._create_task, work, attempt, on_end))
        if not self._is_woken:  # one system call serves all that come before the loop has its turn
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._create_tasks)

    def _create_tasks(self) -> None:
        self._is_woken = False
        while self._new:
            self._new.popleft()()

    def _create_task(self, work: Awaitable[object], attempt: Attempt, on_end: OnEnd) -> None:
        task = self._loop.create_task(_await(work, attempt, self._descendants))
        self._tasks.add(task)
        task.add_done_callback(partial(self._end_task, attempt, on_end))

    def _end_task(self, attempt: Attempt, on_end: OnEnd, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if task.cancelled():  # by the application, before the handler had begun
            attempt.error = asyncio.CancelledError()
        on_end(attempt)

    def _event_loop(self) -> None:
        while True:  # the application may stop it
            self._loop.run_forever()


async def _await(work: Awaitable[object], attempt: Attempt, descendants: Descendants) -> None:
    """Keeps the error in the attempt, because SystemExit in a task would end the whole loop."""
    task = asyncio.current_task()
    assert task
    started: list[Stat] = []
    started_here.set(started)

    def cancel() -> None:
        if not task.done():
            descendants.remember(attempt, started)
            task.cancel()

    attempt.cancel = partial(task.get_loop().call_soon_threadsafe, cancel)
    try:
        attempt.result = await work
    except BaseException as error:
        interruption = attempt.interruption
        attempt.error = interruption.with_traceback(error.__traceback__) if interruption else error
    finally:
        attempt.cancel = None  # frees the message now, as the two refer to each other


def _fastest_loop() -> asyncio.AbstractEventLoop:
    # uvloop lacks a few of asyncio's calls, so it is not enough that some library installed it.
    loop: asyncio.AbstractEventLoop = (sys.modules.get("uvloop") or asyncio).new_event_loop()
    return loop
