"""Publishes a worker's retries, dead letters and replies.

It has connections of its own: in an alarm, the broker stops reading from one that publishes,
and the acks that would end the alarm must still get through.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pika import BasicProperties, DeliveryMode

from amqpmgr.config.destinations import Destinations
from amqpmgr.config.queue import dead_queue
from amqpmgr.config.servers import Amqp
from amqpmgr.errors import ServerError, ServerTimeoutError
from amqpmgr.messaging import headers
from amqpmgr.messaging.lender import Lender
from amqpmgr.messaging.line import Line
from amqpmgr.messaging.publisher import Envelope, NotTakenError
from amqpmgr.messaging.topology import dead_letter_arguments
from amqpmgr.worker.failure import Crashed, Failure

_TIMEOUT = 10.0
_ROOM_FOR_THE_LADDER = 8 * 1024  # its headers, and the x-death entries of each step


class Received(NamedTuple):
    queue: str
    tag: int
    exchange: str
    routing_key: str
    properties: BasicProperties
    body: bytes


class Outlet:
    def __init__(
        self, broker: Amqp, name: str, destinations: Destinations, hold_on: Callable[[str], bool]
    ) -> None:
        """`hold_on` is told why a publish is held up, and says whether to go on waiting."""
        self._destinations = destinations
        self._hold_on = hold_on
        self._lines = Lender(lambda: Line(broker, f"{name} (publishing)", _TIMEOUT), patience=0)

    def retry(self, received: Received, failure: Failure, delay: float) -> None:
        """By the queue's name, so that no other queue on its exchange gets it again."""
        added: dict[str, Any] = {headers.ATTEMPT: failure.attempt + 1}
        if isinstance(failure.error, Crashed):
            added[headers.CRASHED] = True
        self._send_round(received, added, delay)

    def postpone(self, received: Received, delay: float) -> None:
        self._send_round(received, {}, delay)

    def _send_round(self, received: Received, added: dict[str, Any], delay: float) -> None:
        envelope = Envelope("", received.queue, received.body, _passed_on(received, added))
        with self._lines.borrow() as line:
            room = line.connection.max_header_size - _ROOM_FOR_THE_LADDER
            if headers.size_of(envelope.properties) > room:
                raise NotTakenError("its headers are too large for a retry")
            self._send(line, line.ladder.delayed(envelope, delay) if delay else envelope)

    def bury(self, received: Received, failure: Failure) -> str:
        dead, details = dead_queue(received.queue), failure.as_headers()
        properties = _passed_on(received, details)
        properties.delivery_mode = DeliveryMode.Persistent.value
        with self._lines.borrow() as line:
            _make_fit(properties, line.connection.max_header_size)
            definition = self._destinations.definition(received.queue)
            line.queues.ensure(dead, dead_letter_arguments(definition))
            self._send(line, Envelope("", dead, received.body, properties))
        if received.properties.reply_to:
            told = {name: details[name] for name in (headers.ERROR, headers.TRACEBACK)}
            with suppress(ServerError):  # another try would repeat the dead letter
                self.reply(received, b"", None, told)
        return dead

    def reply(
        self,
        received: Received,
        body: bytes,
        content_type: str | None,
        table: dict[str, Any] | None = None,
    ) -> None:
        request = received.properties
        properties = BasicProperties(
            content_type=content_type,
            correlation_id=request.correlation_id,
            delivery_mode=request.delivery_mode,
            headers=table,
        )
        with self._lines.borrow() as line:
            # A direct reply that is mandatory is returned even when it has arrived.
            self._send(line, Envelope("", str(request.reply_to), body, properties), mandatory=False)

    def close(self) -> None:
        self._lines.close()

    def _send(self, line: Line, envelope: Envelope, mandatory: bool = True) -> None:
        publisher, connection = line.publisher, line.connection
        publisher.publish(envelope, mandatory)
        publisher.channel.wait(lambda: not publisher.unconfirmed or connection.is_blocked, _TIMEOUT)
        # It will arrive when the alarm ends, so sending it anew would only make copies.
        while publisher.unconfirmed and connection.is_blocked:
            if not self._hold_on(why := f"{connection} is in a memory or disk alarm"):
                raise ServerTimeoutError(why)
            connection.poll(0.2)
        publisher.confirm_all()


def _passed_on(received: Received, added: dict[str, Any]) -> BasicProperties:
    origin = {headers.EXCHANGE: received.exchange, headers.ROUTING_KEY: received.routing_key}
    return headers.for_new_trip(received.properties, origin | added)


def _make_fit(properties: BasicProperties, room: int) -> None:
    """Our own headers give way, the largest first, so that the user's stay whole."""
    table = properties.headers or {}
    ours = table.keys() - headers.users_headers(table)
    for name in sorted(ours, key=lambda name: -len(str(table[name]))):
        if headers.size_of(properties) > room:
            del table[name]
