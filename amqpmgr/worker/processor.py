"""One attempt at one message, from its hooks to a safe outcome."""

import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from amqpmgr.brokers.base import AnyConsumer, AnyDelivery
from amqpmgr.brokers.rabbitmq.connection import RefusedError
from amqpmgr.brokers.rabbitmq.publisher import NotTakenError
from amqpmgr.brokers.rabbitmq.republisher import TooLargeError
from amqpmgr.config.program import Program
from amqpmgr.message.exceptions import Reject, Retry
from amqpmgr.message.failure import (
    ConsumerTimeout,
    Crashed,
    Failure,
    Interruption,
    LeaseLost,
    Revoked,
    retry_delay,
)
from amqpmgr.message.hooks import Hooks, notify
from amqpmgr.message.serializers import Decoding, content_type_of_text, encode, format_of
from amqpmgr.util.errors import ServerError, cause
from amqpmgr.worker.crash_notes import CrashNote
from amqpmgr.worker.handlers.base import Handler
from amqpmgr.worker.runtime import log

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_AFTER_A_LOST_LEASE = 1.0
_SHORT_WAIT = 0.5  # two clocks may differ by this much
_REFUSALS = (NotTakenError, RefusedError)

_chance = random.Random()


class Recorder(Protocol):
    """Each raises ServerError until it has saved the outcome, and returns the job's state."""

    def succeed(self, result: object) -> str: ...

    def fail(self, failure: Failure, delay: float | None) -> str: ...


@dataclass(slots=True, eq=False)
class Attempt:
    consumer: AnyConsumer
    delivery: AnyDelivery
    number: int
    thread: int
    policy: Program  # its retries and timeout
    began: float | None = None  # only while the handler runs
    seconds: float = 0.0  # that the handler ran
    note: CrashNote | None = None
    interruption: Interruption | None = None
    interrupted_at: float = 0.0
    cancel: Callable[[], object] | None = None
    # Only for a job, or under a limit.
    recorder: Recorder | None = None
    lease_deadline: float | None = None
    on_return: Callable[[], None] | None = None

    def request_interruption(self, interruption: Interruption) -> None:
        if not self.interruption:
            self.interrupted_at, self.interruption = time.monotonic(), interruption


class Processor:
    """Its methods run without the worker's lock, on any thread."""

    def __init__(
        self,
        handler: Handler,
        hooks: tuple[Hooks, ...],
        program: Program,
        process: str,
        crash_folder: str,
        pause: Callable[[float], bool],
    ) -> None:
        """`pause` waits that long, and is false if the worker is to stop."""
        self.handler = handler
        self.handled = self.failed = 0
        self.seconds = 0.0
        self.held_up: dict[int, str] = {}  # for each thread that cannot get an outcome safe, why
        self.limited: set[Attempt] = set()  # those that wait under a limit
        self.last_early: tuple[float, float] | None = None  # when one came, and how early
        self._hooks = hooks
        self._program = program
        self._process = process
        self._crash_folder = crash_folder
        self.pause = pause
        self._decoding = Decoding(program.serializer, program.accept_pickle)
        self._claim_lock = threading.Lock()

    def await_due(self, attempt: Attempt, due: float) -> bool:
        """For a delayed message that came early. Returns False if it must not run here and now."""
        if (early := due - time.time()) <= _SHORT_WAIT:
            time.sleep(max(early, 0))
            return True
        self.last_early = time.monotonic(), early

        def postpone() -> str:
            attempt.consumer.postpone(attempt.delivery, max(due - time.time(), 0))
            return "done"

        self.finish(attempt, is_safe=bool(self.retry_until_safe(attempt, postpone)))
        return False

    def handle(self, attempt: Attempt) -> bool:
        """Whether it simply succeeded."""
        delivery, message = attempt.delivery, attempt.delivery.message
        message.__decoding__ = self._decoding
        if delivery.is_suspect:
            attempt.note = CrashNote(self._crash_folder, message)
            if attempt.note.had_timed_out:
                self.fail(attempt, ConsumerTimeout())
                return False
            if attempt.note.existed:
                attempt.number += not delivery.has_crashed  # the first crash left no note
                self.fail(attempt, Crashed())
                return False
        wants_reply, content_type = message.reply_to, message.content_type
        attempt.began = time.monotonic()
        try:
            for hook in self._hooks:
                hook.before_handle(message)
            result = self.handler(message, attempt)
            reply = self._encoded(result, content_type) if wants_reply else None
        except BaseException as error:  # even sys.exit, or that message would return for ever
            self._claim_or_wait(attempt)
            self.fail(attempt, error)
            return False
        self._claim_or_wait(attempt)
        self.handled += 1
        if self._hooks:
            notify(self._hooks, "after_handle", message, result)
        recorder = attempt.recorder
        is_recorded = not recorder or self.retry_until_safe(
            attempt, partial(recorder.succeed, result)
        )
        self.finish(attempt, bool(is_recorded) and (not reply or self._reply(attempt, *reply)))
        return not delivery.is_suspect

    def claim(self, attempt: Attempt) -> bool:
        """True for one caller only: the handler's thread, or whoever gives up on that."""
        with self._claim_lock:
            began, attempt.began = attempt.began, None
            if began is not None:
                attempt.seconds = time.monotonic() - began
                self.seconds += attempt.seconds
        return began is not None

    def fail(self, attempt: Attempt, error: BaseException) -> None:
        message = attempt.delivery.message
        failure = Failure(error, attempt.number, self._process)
        self.failed += 1
        is_foreseen = isinstance(error, Reject | Retry | Crashed | ConsumerTimeout | Revoked)
        if not is_foreseen and not self._program.exec:
            print("".join(traceback.format_exception(error)), end="", file=sys.stderr)
        notify(self._hooks, "on_failure", message, error)
        is_awaited = (message.reply_to or "").startswith("amq.")  # a queue that dies with a caller
        delay = retry_delay(failure, attempt.policy, is_awaited, _chance)
        if isinstance(error, LeaseLost):
            delay = _AFTER_A_LOST_LEASE
        sequel = self.retry_until_safe(attempt, lambda: self._pass_on(attempt, failure, delay))
        what = f"attempt {failure.attempt} at {message.message_id or 'a message'} failed"
        log(f"{what}, {sequel or 'so it stays in its queue'}: {failure.summary.splitlines()[0]}")
        self.finish(attempt, is_safe=bool(sequel))

    def hold(self, why: str, seconds: float = 0) -> bool:
        if self.held_up.get(threading.get_ident()) != why:
            log(f"holding on to a message until its outcome is safe: {why}")
        self.held_up[threading.get_ident()] = why
        return self.pause(seconds)

    def _claim_or_wait(self, attempt: Attempt) -> None:
        if not self.claim(attempt):  # it was given up on, so the process is about to end
            threading.Event().wait()
        if attempt.on_return:
            attempt.on_return()

    def _pass_on(self, attempt: Attempt, failure: Failure, delay: float | None) -> str:
        if attempt.recorder and attempt.recorder.fail(failure, delay) == "REVOKED":
            return "and its job is revoked"
        if delay is not None:
            try:
                if isinstance(failure.error, LeaseLost):
                    attempt.consumer.postpone(attempt.delivery, delay)
                else:
                    attempt.consumer.retry(attempt.delivery, failure, delay)
                return f"so it runs again in {delay:.3g} s"
            except TooLargeError as error:  # any other refusal is no fault of this message
                log(f"cannot retry a message: {error}")
        return f"so it is now in {attempt.consumer.dead_letter(attempt.delivery, failure)}"

    def _reply(self, attempt: Attempt, body: bytes, content_type: str | None) -> bool:
        def send() -> str:
            try:
                attempt.consumer.reply(attempt.delivery, body, content_type)
            except _REFUSALS as error:  # the work is done, and must not be done again for this
                log(f"cannot reply: {error}")
            return "done"

        return bool(self.retry_until_safe(attempt, send))

    def retry_until_safe(self, attempt: Attempt, action: Callable[[], str]) -> str | None:
        """Repeats the action, never the handler. None if the server gets the message back."""
        pause = _FIRST_PAUSE
        try:
            while attempt.delivery.is_acked or not attempt.consumer.error:
                try:
                    return action()
                except ServerError as error:
                    if not self.hold(str(error), pause):
                        break
                    pause = min(pause * 2, _LONGEST_PAUSE)
            return None
        finally:
            self.held_up.pop(threading.get_ident(), None)

    def finish(self, attempt: Attempt, is_safe: bool) -> None:
        if is_safe and not attempt.delivery.is_acked:
            attempt.consumer.ack(attempt.delivery)
        limit = attempt.consumer.consumer_timeout
        if limit and attempt.seconds >= limit and not attempt.delivery.is_acked:
            # It comes again as the same attempt, and would run as long each time.
            note = attempt.note or CrashNote(self._crash_folder, attempt.delivery.message)
            note.keep_as_timed_out()
        elif attempt.note:
            note = attempt.note
            (note.keep if note.existed and not is_safe else note.remove)()

    def _encoded(self, result: object, asked_in: str | None) -> tuple[bytes, str | None]:
        """A reply is in the format of its request."""
        if self._program.exec:
            assert isinstance(result, bytes)
            return result, content_type_of_text(result)
        name = format_of(asked_in) if asked_in else self._program.serializer
        is_plain = name == "text" or (name == "json" and isinstance(result, bytes))
        try:
            return encode(result, None if is_plain else name)
        except Exception as error:
            raise Reject(f"the result cannot be sent as a reply: {cause(error)}") from error
