"""Delays a message in the broker, with no plugin.

A message's own TTL would make it wait behind the head of its queue. So there is a queue with a
fixed TTL for each bit of the delay, and a message waits in those whose bit is set:

    exchange 2 --set--> queue 2 --TTL--> exchange 1 --set--> queue 1 --TTL--> ... --> due
               `------------- not set -----^

The exchanges route by headers, which leaves the routing key as it was. Waiting messages depend
on these names, headers and TTLs: to change any of them, add a new version beside this one.
"""

import math
import time
from typing import Any

from amqpmgr.config.queue import UNDELIVERED
from amqpmgr.messaging import headers
from amqpmgr.messaging.publisher import Envelope, NotTakenError
from amqpmgr.messaging.queues import Queues
from amqpmgr.messaging.topology import SAFE_QUORUM, UNLIMITED_QUORUM

_PREFIX = "amqpmgr.delay.v1"
_DUE = f"{_PREFIX}.due"
_SINK = f"{_PREFIX}.sink"

_UNIT_MS = 10
# A RabbitMQ 4 quorum queue lets a priority above this overtake, and expires only its head.
_HIGHEST_NORMAL_PRIORITY = 4
_RECHECK_AFTER = 1.0


class NoDestinationError(NotTakenError):
    pass


def units(delay: float) -> int:
    """Rounded up, so that a message is never early."""
    return max(math.ceil(round(delay * 1000 / _UNIT_MS, 6)), 1)


class Ladder:
    """Declares each step when it is first needed."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._heights: dict[str, int] = {}
        self._checked_at: dict[tuple[str, str], float] = {}

    def delayed(self, envelope: Envelope, delay: float) -> Envelope:
        """The same message, addressed to the ladder. Raises if its destination is missing."""
        count = units(delay)
        height = count.bit_length()
        is_urgent = (envelope.properties.priority or 0) > _HIGHEST_NORMAL_PRIORITY
        lane = f"{_PREFIX}.urgent" if is_urgent else _PREFIX
        self._build(lane, height)
        route: dict[str, Any] = {_bit(step): bool(count >> step & 1) for step in range(height)}
        route[headers.DELAYED_TO] = self._way_out(envelope.exchange, envelope.key)
        properties = headers.for_new_trip(envelope.properties, route)
        assert properties.headers
        properties.headers.setdefault(headers.EXCHANGE, envelope.exchange)
        return envelope._replace(exchange=_step(lane, height - 1), properties=properties)

    def _build(self, lane: str, height: int) -> None:
        request = self._queues.request
        if not self._heights:
            self._exchange(UNDELIVERED, "fanout")
            self._queues.ensure(UNDELIVERED, UNLIMITED_QUORUM)
            request("queue_bind", UNDELIVERED, UNDELIVERED, "")
            self._exchange(_DUE, "headers", {"alternate-exchange": UNDELIVERED})
        for step in range(self._heights.get(lane, 0), height):
            name, below = _step(lane, step), _step(lane, step - 1) if step else _DUE
            self._exchange(name, "headers")
            # One more, since the broker cuts the time of arrival to whole milliseconds.
            self._waiting_room(name, (_UNIT_MS << step) + 1, below)
            request("queue_bind", name, name, "", arguments={_bit(step): True})
            request("exchange_bind", below, name, "", arguments={_bit(step): False})
            self._heights[lane] = step + 1

    def _way_out(self, exchange: str, key: str) -> str:
        """Binds whatever takes the message when it is due, and returns the name it is bound by."""
        name = f"{_PREFIX}.to.{exchange}" if exchange else key
        now = time.monotonic()
        if now - self._checked_at.get((exchange, name), -math.inf) < _RECHECK_AFTER:
            return name
        match = {headers.DELAYED_TO: name}
        if exchange:
            if not self._queues.if_found("exchange_declare", exchange, passive=True):
                raise NoDestinationError(f"there is no exchange named {exchange}")
            # Its alternate takes over if that exchange is deleted.
            self._exchange(name, "fanout", {"alternate-exchange": UNDELIVERED})
            self._queues.request("exchange_bind", exchange, name, "")
            self._queues.request("exchange_bind", name, _DUE, "", arguments=match)
            # The last step keeps what reaches no queue, and 32 of those stop it for good.
            self._queues.ensure(_SINK, {"x-queue-type": "quorum", "x-message-ttl": 0})
            self._queues.request("queue_bind", _SINK, _DUE, "", arguments=match)
        elif not self._queues.if_found("queue_bind", name, _DUE, "", arguments=match):
            raise NoDestinationError(f"there is no queue named {name}")
        if len(self._checked_at) > 1000:
            self._checked_at.clear()
        self._checked_at[exchange, name] = now
        return name

    def _exchange(self, name: str, kind: str, arguments: dict[str, str] | None = None) -> None:
        self._queues.request("exchange_declare", name, kind, durable=True, arguments=arguments)

    def _waiting_room(self, name: str, milliseconds: int, exchange: str) -> None:
        expiry = {"x-message-ttl": milliseconds, "x-dead-letter-exchange": exchange}
        self._queues.declare(name, SAFE_QUORUM | expiry)


def _step(lane: str, step: int) -> str:
    return f"{lane}.{step:02}"


def _bit(step: int) -> str:
    return f"amqpmgr-delay-{step}"
