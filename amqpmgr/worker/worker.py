"""Runs the handler for each message, and stays subscribed.

Delivery is at least once. A message is acked only after its handler has returned or its dead
letter is confirmed, and a stop finishes the running message and sends every ack that is owed.

The handler runs on the thread that polls the connection, since a hand-over to another thread
halves the rate. That thread holds `_lock` except while the handler runs, which is when the keeper
thread can take it to send heartbeats and acks.
"""

import random
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from amqpmgr.comm.report import Report
from amqpmgr.comm.reporter import Reporter
from amqpmgr.config.servers import Amqp
from amqpmgr.errors import ServerError
from amqpmgr.messaging.connection import Connection, RefusedError
from amqpmgr.messaging.message import Message
from amqpmgr.worker.function import Handler, call
from amqpmgr.worker.subscription import Delivery, Subscription

_KEEPER_INTERVAL = 0.25
_REPORT_INTERVAL = 2.0
_MAX_RECONNECT_DELAY = 5.0
_STEADY_AFTER = 10.0  # a connection that lasted this long starts the delays afresh


class Worker:
    def __init__(
        self, handler: Handler, broker: Amqp, name: str, queues: Sequence[str], prefetch: int
    ) -> None:
        self._handler = handler
        self._broker = broker
        self._name = name
        self._queues = queues
        self._prefetch = prefetch
        self._reporter = Reporter()
        self._lock = threading.Lock()
        self._subscription: Subscription | None = None
        self._trouble: str | None = None
        self._is_refused = False
        self._is_stopping = False
        self._is_busy = False
        self._handled = self._failed = 0
        self._handling_seconds = 0.0

    def run(self) -> None:
        self._lock.acquire()
        threading.Thread(target=self._keep, name="keeper", daemon=True).start()
        delay = 0.0
        while not self._is_stopping:
            began = time.monotonic()
            try:
                self._serve()
            except ServerError as error:
                self._is_refused = isinstance(error, RefusedError)
                self._note_trouble(str(error))
                delay = 0.0 if time.monotonic() - began > _STEADY_AFTER else delay
                delay = min(delay * 2 or 0.2, _MAX_RECONNECT_DELAY)
                self._pause(delay * random.uniform(0.5, 1))
        self._reporter.send(self._report())

    def stop(self) -> None:
        """Safe from a signal handler."""
        self._is_stopping = True
        if subscription := self._subscription:
            subscription.connection.wake()

    def _serve(self) -> None:
        name = f"amqpmgr worker {self._name}"
        connection = Connection(self._broker, name, give_up=lambda: self._is_stopping)
        try:
            subscription = Subscription(connection, self._queues, self._prefetch)
        except ServerError:
            connection.close()
            raise
        self._subscription = subscription
        self._note_trouble(None)
        try:
            while not self._is_stopping:
                subscription.raise_if_ended()
                if subscription.waiting:
                    self._handle(subscription, subscription.waiting.popleft())
                else:
                    subscription.exchange()
        finally:
            self._subscription = None
            subscription.close()

    def _handle(self, subscription: Subscription, delivery: Delivery) -> None:
        queue, _, redelivered, properties, body = delivery
        headers = dict(properties.headers or ())  # a copy: a dead letter keeps the original
        kind = properties.content_type  # pika gives bytes if it is not UTF-8
        message = Message(
            body,
            headers=headers,
            content_type=kind if isinstance(kind, str) else None,
            queue=queue,
            redelivered=redelivered,
        )
        if error := self._call_unlocked(message):
            subscription.raise_if_ended()
            subscription.dead_letters.put(queue, body, properties, error)
            _say(f"the handler failed, so the message is now in {queue}.dead")
            self._failed += 1
        else:
            self._handled += 1
        subscription.settle(delivery)

    def _call_unlocked(self, message: Message) -> BaseException | None:
        self._is_busy = True
        self._lock.release()
        began = time.perf_counter()
        try:
            call(self._handler, message)
        except BaseException as error:  # even sys.exit, or that message would return for ever
            traceback.print_exc()
            return error
        finally:
            self._handling_seconds += time.perf_counter() - began
            self._lock.acquire()
            self._is_busy = False
        return None

    def _keep(self) -> None:
        last_report, due = None, 0.0
        while True:
            time.sleep(_KEEPER_INTERVAL)
            if self._lock.acquire(blocking=False):
                try:
                    with suppress(ServerError):  # the main thread finds it when the handler ends
                        if self._subscription:
                            self._subscription.exchange(0)
                finally:
                    self._lock.release()
            report = self._report()
            if report != last_report or time.monotonic() >= due:
                self._reporter.send(report)
                last_report, due = report, time.monotonic() + _REPORT_INTERVAL

    def _report(self) -> Report:
        subscription = self._subscription
        trouble = subscription.trouble if subscription else self._trouble
        stats = {
            "subscribed": bool(subscription and not trouble),
            "trouble": trouble and trouble[:300],
            "handled": self._handled,
            "failed": self._failed,
            "handling_seconds": round(self._handling_seconds, 6),
        }
        if not subscription:
            return Report("stats", stats | {"refused": self._is_refused})
        return Report("busy" if self._is_busy or subscription.waiting else "idle", stats)

    def _note_trouble(self, trouble: str | None) -> None:
        if trouble != self._trouble and not self._is_stopping:
            _say(f"{trouble}; trying again" if trouble else "subscribed again")
        self._trouble = trouble
        self._reporter.send(self._report())

    def _pause(self, seconds: float) -> None:
        # In slices, because a signal handler cannot safely set a threading.Event.
        deadline = time.monotonic() + seconds
        while not self._is_stopping and time.monotonic() < deadline:
            time.sleep(0.05)


def _say(text: str) -> None:
    print(f"amqpmgr: {text}", file=sys.stderr)
