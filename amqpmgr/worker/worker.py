"""Runs the handler for each message, and stays subscribed.

Delivery is at least once. A message is acked only after its handler has returned or its retry or
dead letter is confirmed, and a stop finishes what is running and sends every ack that is owed.

A handler runs on the thread that took its message from the connection, since a hand-over to
another thread halves the rate. Whoever holds `_lock` may use the connection. A thread holds it
except while its handler runs; then an idle thread takes it, or the keeper, for heartbeats and acks.
"""

import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from amqpmgr.comm.report import Report
from amqpmgr.comm.reporter import Reporter
from amqpmgr.config.program import Program
from amqpmgr.messaging.connection import RefusedError
from amqpmgr.util.errors import ServerError
from amqpmgr.worker import EXIT_HUNG
from amqpmgr.worker.attempts import Attempt, Attempts, say
from amqpmgr.worker.descendants import kill_rest_of_session
from amqpmgr.worker.guard import Guard
from amqpmgr.worker.handler import HandlerTimeout, Interruption, LeaseLost
from amqpmgr.worker.source import AnySource
from amqpmgr.worker.stopping import Stopping
from amqpmgr.worker.threads import start_thread
from amqpmgr.worker.watchdog import GRACE, Watchdog

_KEEPER_INTERVAL = 0.25
_REPORT_INTERVAL = 2.0
_MAX_RECONNECT_DELAY = 5.0
_EARLY_SHOWN_FOR = 600.0
_STEADY_AFTER = 10.0  # a connection that lasted this long starts the delays afresh


class Worker:
    def __init__(
        self,
        connect: Callable[[], AnySource],
        attempts: Attempts,
        program: Program,
        stopping: Stopping,
        run: Callable[[Attempt], bool],
    ) -> None:
        """`run` sees an attempt through, and says whether it simply succeeded."""
        self._run = run
        self._guard = Guard(program) if Guard.is_needed(program) else None
        self._objection: str | None = None  # the guard's, as last logged
        self._connect = connect
        self._attempts = attempts
        self._program = program
        self._stopping = stopping
        self._reporter = Reporter()
        self._lock = threading.Lock()
        self._source: AnySource | None = None
        self._running: set[Attempt] = set()
        self._watchdog = Watchdog(self._longest_timeout)
        self._last_suspect: Attempt | None = None
        self._trouble: str | None = None
        self._consumer_timeout: float | None = None  # the broker's, once it has struck
        self._is_refused = self._has_hung = False
        self._reconnect_delay = self._connected_at = 0.0

    def run(self) -> None:
        self._attempts.handler.start(self._watchdog)
        self._watchdog.reset()  # a hook may keep the GIL at the first message
        start_thread(self._keep)
        if self._program.threads == 1:
            self._work()
        else:
            for thread in [start_thread(self._work) for _ in range(self._program.threads)]:
                while thread.is_alive():  # a signal that another thread takes would not wake us
                    thread.join(_KEEPER_INTERVAL)
        self._finish()

    def stop(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._stopping.is_asked = True
        if source := self._source:
            source.wake(for_good=True)

    def _work(self) -> None:
        lock, is_plain = self._lock, True
        lock.acquire()
        while attempt := self._next(must_flush=not is_plain):
            lock.release()
            due = attempt.delivery.due
            is_plain = (not due or self._attempts.await_due(attempt, due)) and self._run(attempt)
            self._running.discard(attempt)
            if not lock.acquire(blocking=False):
                if source := self._source:
                    source.wake()
                lock.acquire()
        lock.release()

    def _next(self, must_flush: bool) -> Attempt | None:
        """None once the worker is to stop."""
        while not self._stopping.is_asked:
            try:
                if self._guard and self._stands_by(self._guard):
                    continue
                source = self._source or self._subscribe()
                source.raise_if_ended()
                if must_flush:  # or a crash could give one message two retries
                    source.flush()
                    must_flush = False
                if not source.waiting or (self._running and self._must_wait(source)):
                    source.fetch()
                    continue
                delivery = source.take()
                if self._program.no_ack:
                    source.settle(delivery)
                    delivery.is_settled, delivery.is_suspect = True, False
                    source.tend()
                elif delivery.is_suspect:
                    source.flush()
            except ServerError as error:
                self._recover(error)
                continue
            number = delivery.message.attempt
            attempt = Attempt(source, delivery, number, threading.get_ident(), self._program)
            self._running.add(attempt)
            self._last_suspect = attempt if delivery.is_suspect else None
            return attempt
        return None

    def _stands_by(self, guard: Guard) -> bool:
        source = self._source
        if not guard.objection:
            if source:
                source.resume()
            return False
        if not self._connected_at:  # producers need its queues meanwhile
            self._connect().close()
            self._connected_at = time.monotonic()
        if source and self._running:
            source.pause()
            source.tend()
        elif source:
            self._source = None
            source.close()
        self._lock.release()
        self._stopping.pause(_KEEPER_INTERVAL)
        self._lock.acquire()
        return True

    def _must_wait(self, source: AnySource) -> bool:
        """A suspect runs alone, so that a crash can only be its own."""
        return source.waiting[0].is_suspect or self._last_suspect in self._running

    def _subscribe(self) -> AnySource:
        source = self._connect()
        try:
            source.resume()
        except ServerError:
            source.close()
            raise
        self._source = source
        self._connected_at = time.monotonic()
        self._note_trouble(None)
        if self._stopping.is_asked:
            self.stop()  # it came too early to wake this source
        return source

    def _recover(self, error: ServerError) -> None:
        source, self._source = self._source, None
        if source:
            self._consumer_timeout = source.consumer_timeout or self._consumer_timeout
            source.close()
            if time.monotonic() - self._connected_at > _STEADY_AFTER:
                self._reconnect_delay = 0
        self._is_refused = isinstance(error, RefusedError)
        self._note_trouble(str(error))
        self._reconnect_delay = min(self._reconnect_delay * 2 or 0.2, _MAX_RECONNECT_DELAY)
        self._stopping.pause(self._reconnect_delay * random.uniform(0.5, 1))

    def _finish(self) -> None:
        with self._lock:
            source, self._source = self._source, None
            if source:
                source.close()
        self._reporter.send(self._report())
        if self._has_hung:
            kill_rest_of_session()  # there may be no dispatcher to do it before the retry runs
            os._exit(EXIT_HUNG)

    def _keep(self) -> None:
        last_report, due = None, 0.0
        while True:
            time.sleep(_KEEPER_INTERVAL)
            objection = self._guard.objection if self._guard else None
            if objection != self._objection:
                say(f"taking no messages: {objection}" if objection else "taking messages again")
                self._objection = objection
            if self._lock.acquire(blocking=False):
                try:
                    with suppress(ServerError):  # a working thread finds it when its handler ends
                        if source := self._source:
                            if objection:
                                source.pause()
                            source.tend()
                finally:
                    self._lock.release()
            elif objection and (source := self._source):
                source.wake()
            self._watchdog.reset()
            self._end_overdue()
            report = self._report()
            if report != last_report or time.monotonic() >= due:
                self._reporter.send(report)
                last_report, due = report, time.monotonic() + _REPORT_INTERVAL

    def _longest_timeout(self) -> float:
        timeouts = [attempt.policy.timeout for attempt in list(self._running)]
        return max(timeouts, default=self._program.timeout)

    def _end_overdue(self) -> None:
        running, stuck = list(self._running), {}
        for attempt in running:
            if (began := attempt.began) is None:
                continue
            now = time.monotonic()
            if 0 < attempt.policy.timeout < now - began:
                attempt.end_with(HandlerTimeout(attempt.policy.timeout))
            if attempt.lease_ends and now > attempt.lease_ends:
                attempt.end_with(LeaseLost())
            if attempt.ending:
                self._attempts.handler.interrupt(attempt)
                if now - attempt.ending_since > GRACE:
                    stuck[attempt] = attempt.ending
        if stuck and not self._has_hung:
            ending = next(iter(stuck.values()))
            say(f"a handler cannot be interrupted, so this process will end: {ending}")
            self._has_hung = True
            self.stop()
        # The others finish first. Until then it still runs, so no retry may begin beside it.
        if stuck and len(stuck) == len(running):
            start_thread(self._abandon, {a: e for a, e in stuck.items() if self._attempts.claim(a)})

    def _abandon(self, stuck: dict[Attempt, Interruption]) -> None:
        """Only the end of their process can stop these handlers."""
        for attempt, ending in stuck.items():
            self._attempts.fail(attempt, ending.with_traceback(_stack_of(attempt.thread)))
            self._running.discard(attempt)
        while self._running:
            time.sleep(0.05)
        self._finish()

    def _report(self) -> Report:
        source, attempts = self._source, self._attempts
        trouble = source.trouble if source else self._trouble
        stats = {
            "subscribed": bool(source and not trouble),
            "trouble": trouble and trouble[:300],
            "unacked": len(self._running) + (len(source.waiting) if source else 0),
            "handled": attempts.handled,
            "failed": attempts.failed,
            "handling_seconds": round(attempts.seconds, 6),
        }
        for why in list(attempts.held_up.values())[:1]:
            stats["held"] = why[:300]
        if limit := (source and source.consumer_timeout) or self._consumer_timeout:
            stats["consumer_timeout"] = limit
        if (early := attempts.last_early) and time.monotonic() - early[0] < _EARLY_SHOWN_FOR:
            stats["early"] = round(early[1], 1)
        if attempts.limited:
            stats["limited"] = True
        if objection := self._objection:
            stats |= {"subscribed": False, "trouble": None, "held": objection[:300], "paused": True}
            return Report("busy" if self._running else "idle", stats)
        if not source:
            return Report("stats", stats | {"refused": self._is_refused})
        return Report("busy" if self._running or source.waiting else "idle", stats)

    def _note_trouble(self, trouble: str | None) -> None:
        if trouble != self._trouble and not self._stopping.is_asked:
            say(f"{trouble}; trying again" if trouble else "subscribed again")
        self._trouble = trouble
        self._reporter.send(self._report())


def _stack_of(thread: int) -> TracebackType | None:
    frame, stack = sys._current_frames().get(thread), None
    while frame:
        stack = TracebackType(stack, frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back
    return stack
