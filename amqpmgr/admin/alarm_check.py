"""Finds out whether RabbitMQ would take a message now, without sending it a real one.

In a memory or disk alarm, the broker leaves a message unread until the alarm ends. It then
delivers the message, even if its publisher has given up on it and has sent another.
"""

import time
from dataclasses import replace

from amqpmgr.config.servers import Amqp
from amqpmgr.errors import ServerError
from amqpmgr.messaging.connection import Connection
from amqpmgr.messaging.lender import Lender

_BLOCK_IS_TRUSTED_FOR = 60.0  # then it connects anew, in case that broker has vanished


class AlarmCheck:
    """Safe across threads. It keeps its connection, since in an alarm a closed one lingers."""

    def __init__(self, settings: Amqp) -> None:
        self._probes = Lender(lambda: _Probe(settings), patience=0)

    def raise_if_in_alarm(self) -> None:
        with self._probes.borrow() as probe:
            broker, is_blocked = str(probe.connection), probe.connection.is_blocked
        if is_blocked:
            raise ServerError(f"{broker} is in a memory or disk alarm, so nothing was published")

    def close(self) -> None:
        self._probes.close()


class _Probe:
    """A connection whose `is_blocked` is up to date whenever it is lent."""

    def __init__(self, settings: Amqp) -> None:
        # Nobody polls it between uses, so it could not keep heartbeats.
        self.connection = Connection(replace(settings, heartbeat=0), "amqpmgr alarm check")
        try:
            self._channel = self.connection.channel()
            self._channel.call(self._channel.raw.tx_select)
            self._try_publishing()
        except BaseException:
            self.close()
            raise

    def check(self, idle_seconds: float) -> None:
        self.connection.poll(0)
        if not self.connection.is_blocked:
            self._try_publishing()
        elif time.monotonic() - self._tried_at > _BLOCK_IS_TRUSTED_FOR:
            raise ServerError("it has been blocked for too long")

    def close(self) -> None:
        self.connection.close()

    def _try_publishing(self) -> None:
        """The broker tells only a connection that publishes. The rollback discards the message."""
        self._tried_at = time.monotonic()
        channel = self._channel
        channel.raise_if_closed()
        replies: list[object] = []
        channel.raw.basic_publish("", "", b"probe")
        channel.raw.tx_rollback(replies.append)
        channel.wait(lambda: replies or self.connection.is_blocked)
