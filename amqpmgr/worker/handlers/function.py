"""Calls a plain or an async function for each message: `function`."""

import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from amqpmgr.config.program import Program
from amqpmgr.message.exceptions import Reject
from amqpmgr.message.message import Message
from amqpmgr.message.serializers import encode, format_of
from amqpmgr.util.errors import cause
from amqpmgr.util.procfs import Stat
from amqpmgr.worker.handlers.base import Handler
from amqpmgr.worker.handlers.descendants import Descendants, started_here, track_subprocesses
from amqpmgr.worker.pipeline import Attempt, Reply

_INTERRUPT = signal.SIGRTMIN + 1  # SIGALRM stays the application's

_Result = tuple[object, BaseException | None]


class FunctionHandler(Handler):
    def __init__(self, function: Callable[[Message], object], program: Program) -> None:
        self._function = function
        self._is_threaded = program.threads > 1
        self._serializer = program.serializer
        self._sync_attempt: Attempt | None = None  # the running one; meaningless with threads
        self._run_async: Callable[[Coroutine[Any, Any, _Result]], _Result] | None = None
        self._loop_lock = threading.Lock()

    def start(self) -> None:
        self._descendants = Descendants(self._is_threaded)
        if not self._is_threaded:  # Python runs signal handlers in the main thread alone
            signal.signal(_INTERRUPT, self._raise_interruption)

    def handle(self, message: Message, attempt: Attempt) -> object:
        self._sync_attempt = attempt
        try:
            try:
                result = self._function(message)
            finally:
                self._sync_attempt = None
            if result is None or not inspect.isawaitable(result):
                return result
            with self._loop_lock:
                self._run_async = self._run_async or _event_loop(is_shared=self._is_threaded)
            result, error = self._run_async(_awaited(result, attempt, self._descendants))
            if error:
                raise error
            return result
        finally:
            if attempt.interruption:  # or its processes would run on beside the retry
                self._descendants.kill(attempt)

    def encode_reply(self, result: object, request_type: str | None) -> Reply:
        """Encodes the result in the format of its request."""
        name = format_of(request_type) if request_type else self._serializer
        ack_can_wait = name == "text" or (name == "json" and isinstance(result, bytes))
        try:
            return encode(result, None if ack_can_wait else name)
        except Exception as error:
            raise Reject(f"the result cannot be sent as a reply: {cause(error)}") from error

    def interrupt(self, attempt: Attempt) -> None:
        if cancel := attempt.cancel:
            attempt.cancel = None  # once, so that it can clean up
            cancel()
        elif not self._is_threaded and self._sync_attempt is attempt:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _raise_interruption(self, *_: object) -> None:
        if (attempt := self._sync_attempt) and attempt.interruption:
            self._sync_attempt = None  # once, so that it can clean up
            self._descendants.remember(attempt)
            raise attempt.interruption


async def _awaited(
    result: Awaitable[object], attempt: Attempt, descendants: Descendants
) -> _Result:
    """Returns the result or the error, because SystemExit in a task would end the whole loop."""
    import asyncio

    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    started: list[Stat] = []
    started_here.set(started)

    def cancel() -> None:
        if not task.done():
            descendants.remember(attempt, started)
            task.cancel()

    attempt.cancel = partial(loop.call_soon_threadsafe, cancel)
    try:
        return await result, None
    except BaseException as error:
        if attempt.interruption:
            return None, attempt.interruption.with_traceback(error.__traceback__)
        return None, error


def _event_loop(is_shared: bool) -> Callable[[Coroutine[Any, Any, _Result]], _Result]:
    """Returns a runner of coroutines. All share a loop, so that they can share connections."""
    import asyncio

    loop = asyncio.new_event_loop()
    if not is_shared:
        asyncio.set_event_loop(loop)
        return loop.run_until_complete
    track_subprocesses()
    threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
