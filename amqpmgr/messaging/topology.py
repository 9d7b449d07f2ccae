"""Declares queues, exchanges and bindings. Nothing that exists is changed or deleted."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from amqpmgr.config.destinations import Destinations
from amqpmgr.config.queue import (
    Queue,
    alternate,
    copies,
    dead_queue,
    has_alternate,
    routing_keys,
)
from amqpmgr.messaging.connection import RefusedError
from amqpmgr.messaging.queues import Queues

Arguments = dict[str, Any]

_QUORUM = {"x-queue-type": "quorum"}
# Otherwise dead-lettering drops a message whose destination is gone or full.
SAFE_QUORUM = _QUORUM | {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
# Each look at a dead letter counts as a delivery, and RabbitMQ 4 drops a message after 20.
UNLIMITED_QUORUM = _QUORUM | {"x-delivery-limit": 2**31 - 1}

_INEQUIVALENT = re.compile(r"inequivalent arg '(.+?)' .*: received (.*) but current is (.*)", re.S)


def dead_letter_arguments(queue: Queue | None) -> Arguments | None:
    """Dead letters are as safe as the queue that they came from."""
    return UNLIMITED_QUORUM if queue and queue.type == "quorum" else None


class Topology:
    """Each method gives the mismatches that it finds, in words, and declares the rest."""

    def __init__(self, queues: Queues, destinations: Destinations) -> None:
        self._queues = queues
        self._destinations = destinations

    def declare(self, wanted: Iterable[Queue | None]) -> list[str]:
        mismatches: list[str] = []
        for queue in self._needed(wanted):
            try:
                mismatches += self._declare(queue)
            except RefusedError as refusal:  # such as for lack of permission
                mismatches.append(f"cannot declare {queue.name}: {refusal}{_source(queue)}")
        return list(dict.fromkeys(mismatches))

    def compare(self, wanted: Iterable[Queue]) -> list[str]:
        """Creates nothing."""
        mismatches: list[str] = []
        for queue in self._needed(wanted):
            exchange = queue.exchange
            if exchange and self._queues.if_found("exchange_declare", exchange, passive=True):
                mismatches += self._exchange(queue)
            for number, name in enumerate(copies(queue.name, queue.duplicate)):
                if self._queues.depth(name):
                    mismatches += self._queue(queue, name, number)
        return list(dict.fromkeys(mismatches))

    def _needed(self, wanted: Iterable[Queue | None]) -> list[Queue]:
        return [queue for queue in self._destinations.needed_by(wanted) if queue.broker == "amqp"]

    def _declare(self, queue: Queue) -> Iterator[str]:
        request = self._queues.request
        if has_alternate(queue):  # first, so that there is no moment without it
            catcher = alternate(str(queue.exchange))
            if not self._queues.if_found("exchange_declare", catcher, passive=True):
                request("exchange_declare", catcher, "fanout", durable=True)
            self._queues.ensure(alternate(queue.name), dead_letter_arguments(queue))
            request("queue_bind", alternate(queue.name), catcher, "")
        if queue.exchange:
            yield from self._exchange(queue)
        for number, name in enumerate(copies(queue.name, queue.duplicate)):
            if queue.deliver_to:
                self._queues.ensure(self._next_stop(queue, name, number))
            elif queue.type == "quorum":
                self._queues.ensure(dead_queue(name), dead_letter_arguments(queue))
            yield from self._queue(queue, name, number)
            match = queue.match_headers and {**queue.match_headers, "x-match": queue.match}
            for key in routing_keys(queue) if queue.exchange else ():
                key += name.removeprefix(queue.name)
                request("queue_bind", name, queue.exchange, key, arguments=match)

    def _exchange(self, queue: Queue) -> Iterator[str]:
        name = str(queue.exchange)
        if name.startswith("amq."):
            return
        arguments = {"alternate-exchange": alternate(name)} if has_alternate(queue) else {}
        request = partial(self._queues.request, "exchange_declare", durable=True)
        if difference := _difference(request, name, queue.exchange_type, arguments=arguments):
            way_out = ", or set alternate_exchange = no" if "alternate" in difference else ""
            yield f"exchange {name} {difference}{_source(queue)}; it is left as it is{way_out}"

    def _queue(self, queue: Queue, name: str, number: int) -> Iterator[str]:
        asked: Arguments = {}
        if queue.max_priority:
            asked["x-max-priority"] = queue.max_priority
        if queue.single_active_consumer:
            asked["x-single-active-consumer"] = True
        route = {
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": self._next_stop(queue, name, number),
        }
        if queue.delay:
            asked |= route | {"x-message-ttl": math.ceil(round(queue.delay * 1000, 3))}
        # A classic queue is declared with no type, as other clients do; RabbitMQ 3 takes that
        # for a difference. One that has all that was asked for, and no more, matches too.
        preferred = asked | route | SAFE_QUORUM if queue.type == "quorum" else asked
        if not (found := _difference(self._queues.declare, name, preferred)):
            return
        if plain := _difference(self._queues.declare, name, asked | {"x-queue-type": queue.type}):
            plain = plain.replace("x-queue-type = none", "x-queue-type = classic")
            is_other_type = "x-queue-type" in plain and f"= {queue.type}," not in plain
            yield (
                f"queue {name} {plain if is_other_type else found}{_source(queue)}; it is left "
                "as it is: change the definition, or empty the queue and delete it"
            )

    def _next_stop(self, queue: Queue, name: str, number: int) -> str:
        if not queue.deliver_to:
            return dead_queue(name)
        targets = self._destinations.copies(queue.deliver_to)
        return targets[number % len(targets)]


def _difference(declare: Callable[..., object], *args: Any, **options: Any) -> str:
    try:
        declare(*args, **options)
    except RefusedError as refusal:
        if not (found := _INEQUIVALENT.search(str(refusal))):
            raise
        argument, wanted, current = found[1], _plain(found[2]), _plain(found[3])
        return f"exists with {argument} = {current}, but is defined with {wanted}"
    return ""


def _plain(value: str) -> str:
    quoted = re.search(r"'(.*?)'", value)
    return quoted[1] if quoted else value


def _source(queue: Queue) -> str:
    return f" ({queue.places['name']})" if queue.places else ""
