"""Finds the permissions that the broker's user lacks, by requests that change nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from amqpmgr.brokers.rabbitmq.channel import FORBIDDEN, RefusedError
from amqpmgr.brokers.rabbitmq.queues import Queues
from amqpmgr.config.destinations import Destinations
from amqpmgr.config.queue import Queue, alternate, copies, dead_queue, has_alternate
from amqpmgr.util.digests import random_hex

DEFAULT_EXCHANGE = "amq.default"  # its name in a permission

_ALL = ("configure", "write", "read")


class Permission(NamedTuple):
    kind: str  # configure, write or read
    name: str  # of a queue or an exchange; one pattern serves both


def for_bindings(queue: Queue) -> Iterator[Permission]:
    """Yields what the queue's bindings need: to read the exchange, and to write the queue."""
    if queue.exchange:
        yield Permission("read", queue.exchange)
        yield from (Permission("write", name) for name in copies(queue.name, queue.duplicate))
    if has_alternate(queue):
        catcher = alternate(str(queue.exchange))
        yield from (Permission("write", catcher), Permission("read", catcher))
        yield Permission("write", alternate(queue.name))


def for_creating(queue: Queue) -> Iterator[Permission]:
    names = copies(queue.name, queue.duplicate)
    if queue.type == "quorum" or queue.delay:  # these have a dead-letter exchange
        yield Permission("write", DEFAULT_EXCHANGE)
        yield from (Permission("read", name) for name in names)
    if queue.type == "quorum" and not queue.delay:
        names += map(dead_queue, names.copy())
    if queue.exchange and not queue.exchange.startswith("amq."):
        names.append(queue.exchange)
    if has_alternate(queue):
        names += alternate(str(queue.exchange)), alternate(queue.name)
    yield from (Permission("configure", name) for name in names)
    yield from for_bindings(queue)


def for_worker(queues: Queues, name: str, ladder: Iterable[str]) -> Iterator[Permission]:
    """Yields what a worker on that queue needs. `ladder` names what its retries pass through."""
    dead = dead_queue(name)
    yield from (Permission("read", name), Permission("read", dead))
    yield Permission("write", DEFAULT_EXCHANGE)
    yield from (Permission("configure", n) for n in (name, dead) if queues.depth(n) is None)
    for step in ladder:
        yield Permission("write", name)  # the ladder is bound to it
        yield from (Permission(kind, step) for kind in _ALL)


def for_definitions(queues: Queues, destinations: Destinations) -> Iterator[Permission]:
    """Yields what creating the missing queues needs. Somebody else may have made the others."""
    for queue in destinations.defined.values():
        names = copies(queue.name, queue.duplicate)
        if queue.broker == "amqp" and not all(map(queues.depth, names)):
            yield from for_creating(queue)


def missing(queues: Queues, needed: Iterable[Permission]) -> list[Permission]:
    return [permission for permission in dict.fromkeys(needed) if _is_denied(queues, *permission)]


def described(permissions: Iterable[Permission]) -> str:
    """Returns text such as "configure and write mail; read mail.dead"."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for kind, name in sorted(permissions, key=lambda p: _ALL.index(p.kind)):
        kinds[name].append(kind)
    names: dict[str, list[str]] = defaultdict(list)
    for name, (*others, last) in kinds.items():
        names[f"{', '.join(others)} and {last}" if others else last].append(name)
    return "; ".join(f"{actions} {', '.join(group)}" for actions, group in names.items())


def _is_denied(queues: Queues, kind: str, name: str) -> bool:
    """Tries a request that is invalid or does nothing, as the broker checks permissions first."""

    def denial(method: str, *args: Any, **options: Any) -> str:
        try:
            queues.request(method, *args, **options)
        except RefusedError as refusal:
            return str(refusal) if refusal.code == FORBIDDEN else ""
        return ""

    if kind == "configure":
        invalid = {"x-message-ttl": -1}
        return bool(denial("queue_declare", name, durable=True, arguments=invalid))
    # Removing a binding that does not exist is no error. Writing the queue is checked first.
    refusal = denial("queue_unbind", name, name, random_hex(8))
    may_write = "access to queue" not in refusal
    if kind == "write":
        return not may_write
    if may_write:
        return "access to exchange" in refusal
    return bool(denial("basic_consume", name, print, arguments={"x-priority": "invalid"}))
