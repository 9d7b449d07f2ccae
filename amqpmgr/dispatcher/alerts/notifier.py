"""Delivers one alert's notifications in order, and retries while the receiver is down."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from amqpmgr.config.alert import Alert
from amqpmgr.dispatcher.alerts.notification import Notification, deliver
from amqpmgr.dispatcher.context import Context
from amqpmgr.util.errors import Error
from amqpmgr.util.threads import in_thread

_MAX_WAITING = 1000
_MAX_RETRY_DELAY = 60.0
_GIVE_UP_AFTER = 900.0
_TIME_AT_EXIT = 3.0


class Notifier:
    def __init__(self, context: Context, on_done: Callable[[Notification], None]) -> None:
        self._context = context
        self._on_done = on_done
        self._waiting: deque[tuple[Notification, float]] = deque(maxlen=_MAX_WAITING)
        self._is_running = False
        self.error: str | None = None

    def send(self, notification: Notification) -> None:
        self._waiting.append((notification, time.monotonic() + _GIVE_UP_AFTER))
        if not self._is_running:
            self._is_running = True
            self._context.run_in_background(self._run())

    async def _run(self) -> None:
        try:
            while self._waiting:
                notification, deadline = self._waiting.popleft()
                pause = 1.0
                while not await self._try_delivery(notification) and time.monotonic() < deadline:
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, _MAX_RETRY_DELAY)
                self._on_done(notification)
        finally:
            self._is_running = False

    async def _try_delivery(self, notification: Notification) -> bool:
        config = self._context.config  # a reload may have fixed the alert, or removed it
        try:
            if alert := config.alerts.get(notification.alert):
                await _deliver(notification, alert, os.path.dirname(config.path))
        except Error as error:
            if not self.error:
                self._context.events.emit(
                    "failed", notification.alert, str(error), level=logging.ERROR
                )
            self.error = f"alert {notification.alert} was not delivered: {error}"
            return False
        self.error = None
        return True


async def _deliver(notification: Notification, alert: Alert, folder: str) -> None:
    give_up = threading.Event()
    delivery = in_thread("alert", partial(deliver, notification, alert, folder, give_up.is_set))
    try:
        await asyncio.shield(delivery)
    except asyncio.CancelledError:
        if alert.command:  # the daemon is exiting, and nothing else would end the command
            await asyncio.wait([delivery], timeout=_TIME_AT_EXIT)
            give_up.set()
            with suppress(Error, TimeoutError):
                await asyncio.wait_for(delivery, _TIME_AT_EXIT)
        raise
