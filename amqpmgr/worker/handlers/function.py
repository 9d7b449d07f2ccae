"""Calls a plain or an async function, within its timeout."""

import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from amqpmgr.message.message import Message
from amqpmgr.util.procfs import Stat
from amqpmgr.worker.handlers.base import Call, Handler
from amqpmgr.worker.handlers.descendants import Descendants, started_here, track_subprocesses
from amqpmgr.worker.loading import set_default_logging
from amqpmgr.worker.watchdog import Watchdog

_INTERRUPT = signal.SIGRTMIN + 1  # SIGALRM stays the application's

_Result = tuple[object, BaseException | None]


class FunctionHandler(Handler):
    def __init__(self, function: Callable[[Message], object], threads: int) -> None:
        self._function = function
        self._threads = threads
        self._sync_attempt: Call | None = None  # that is running; it means nothing with threads
        self._run_async: Callable[[Coroutine[Any, Any, _Result]], _Result] | None = None
        self._loop_lock = threading.Lock()
        if threads == 1:  # Python runs signal handlers in the main thread alone
            signal.signal(_INTERRUPT, self._raise_interruption)

    def start(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._descendants = Descendants(is_threaded=self._threads > 1)
        set_default_logging()

    def __call__(self, message: Message, call: Call) -> object:
        self._watchdog.cover(call.policy.timeout)  # a task may have a timeout of its own
        self._sync_attempt = call
        try:
            try:
                result = self._function(message)
            finally:
                self._sync_attempt = None
            if result is None or not inspect.isawaitable(result):
                return result
            with self._loop_lock:
                self._run_async = self._run_async or _event_loop(is_shared=self._threads > 1)
            result, error = self._run_async(_awaited(result, call, self._descendants))
            if error:
                raise error
            return result
        finally:
            if call.interruption:  # or they would run on beside the retry
                self._descendants.kill(call)

    def interrupt(self, call: Call) -> None:
        if cancel := call.cancel:
            call.cancel = None  # once, so that it can clean up
            cancel()
        elif self._threads == 1 and self._sync_attempt is call:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _raise_interruption(self, *_: object) -> None:
        if (call := self._sync_attempt) and call.interruption:
            self._sync_attempt = None  # once, so that it can clean up
            self._descendants.remember(call)
            raise call.interruption


async def _awaited(result: Awaitable[object], call: Call, descendants: Descendants) -> _Result:
    """The error is returned, because SystemExit in a task would end the whole loop."""
    import asyncio

    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    started: list[Stat] = []
    started_here.set(started)

    def cancel() -> None:
        if not task.done():
            descendants.remember(call, started)
            task.cancel()

    call.cancel = partial(loop.call_soon_threadsafe, cancel)
    try:
        return await result, None
    except BaseException as error:
        return None, call.interruption.with_traceback(
            error.__traceback__
        ) if call.interruption else error


def _event_loop(is_shared: bool) -> Callable[[Coroutine[Any, Any, _Result]], _Result]:
    """One loop for all messages, so that the application can keep its connections."""
    import asyncio

    loop = asyncio.new_event_loop()
    if not is_shared:
        asyncio.set_event_loop(loop)
        return loop.run_until_complete
    track_subprocesses()
    threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
