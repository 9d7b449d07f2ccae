"""Calls a plain or an async function, within its timeout."""

import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from amqpmgr.messaging.message import Message
from amqpmgr.worker.handler import Handler, HandlerTimeout

_INTERRUPT = signal.SIGRTMIN + 1  # SIGALRM stays the application's

Outcome = tuple[object, BaseException | None]


class FunctionHandler(Handler):
    def __init__(self, function: Callable[[Message], object], timeout: float, threads: int) -> None:
        self._function = function
        self._timeout = timeout
        self._threads = threads
        # Python runs signal handlers in the main thread alone.
        self._is_interruptible = bool(timeout) and threads == 1
        self._deadline: float | None = None  # of the plain call that is running
        self._run_async: Callable[[Coroutine[Any, Any, Outcome]], Outcome] | None = None
        self._loop_lock = threading.Lock()
        if self._is_interruptible:
            signal.signal(_INTERRUPT, self._raise_if_overdue)

    def __call__(self, message: Message) -> object:
        if self._is_interruptible:
            self._deadline = time.monotonic() + self._timeout
        try:
            result = self._function(message)
        finally:
            self._deadline = None
        if result is None or not inspect.isawaitable(result):
            return result
        with self._loop_lock:
            self._run_async = self._run_async or _event_loop(is_shared=self._threads > 1)
        result, error = self._run_async(self._awaited(result))
        if error:
            raise error
        return result

    def interrupt(self) -> None:
        if self._deadline is not None:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _raise_if_overdue(self, *_: object) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self._deadline = None  # once, so that it can clean up
            raise HandlerTimeout(self._timeout)

    async def _awaited(self, result: Awaitable[object]) -> Outcome:
        """The error is returned, because SystemExit in a task would end the whole loop."""
        import asyncio

        limit = asyncio.timeout(self._timeout or None)
        try:
            async with limit:
                return await result, None
        except BaseException as error:
            if limit.expired():
                where = (error.__cause__ or error).__traceback__
                return None, HandlerTimeout(self._timeout).with_traceback(where)
            return None, error


def _event_loop(is_shared: bool) -> Callable[[Coroutine[Any, Any, Outcome]], Outcome]:
    """One loop for all messages, so that the application can keep its connections."""
    import asyncio

    loop = asyncio.new_event_loop()
    if not is_shared:
        asyncio.set_event_loop(loop)
        return loop.run_until_complete
    threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
