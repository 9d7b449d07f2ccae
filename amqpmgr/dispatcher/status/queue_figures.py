"""The queues' part of `status`: their figures, and what waits where it should not."""

import asyncio
import shlex
from collections.abc import Container, Iterable, Iterator
from typing import Any

from amqpmgr.config.program import Program, Queues
from amqpmgr.config.queue import (
    TUBE_FIGURES,
    UNDELIVERED,
    alternate,
    copies,
    dead_queue,
    has_alternate,
)
from amqpmgr.dispatcher.table import Table
from amqpmgr.dispatcher.watch.lookout import Lookout
from amqpmgr.dispatcher.watch.watched import traffic

# `status` answers at once, so a slow server means the figures of the time before.
_TIMEOUT = 0.3


class QueueFigures:
    def __init__(
        self, table: Table, lookout: Lookout, served: Iterable[tuple[Program, Queues]]
    ) -> None:
        self._watchers, self._watched = lookout.watchers, lookout.queues
        self._destinations = table.config.destinations
        self._brokers: dict[str, str | None] = {}  # for each queue; None if nobody can be asked
        self._side_queues: dict[str, object] = {}  # each with a hint that it may now exist
        self._alternates: dict[str, str | None] = {}  # each with its exchange
        for program, queues in served:
            broker = program.broker if table.config.is_on_broker(program) else None
            self._brokers |= {queue: broker or self._brokers.get(queue) for queue in queues}
            if program.is_worker and broker == "amqp":
                failures = table.tally.of(program.name)["failed"]
                self._side_queues |= dict.fromkeys(map(dead_queue, queues), failures)

    def add_defined(self) -> None:
        for queue in self._destinations.defined.values():
            for name in copies(queue.name, queue.duplicate):
                self._brokers[name] = queue.broker
                if queue.type == "quorum" and not queue.delay:
                    self._side_queues.setdefault(dead_queue(name))
            if has_alternate(queue):
                self._alternates[alternate(queue.name)] = queue.exchange
        if "amqp" in self._brokers.values():
            self._side_queues |= dict.fromkeys((*self._alternates, UNDELIVERED))

    async def refresh(self) -> None:
        asked: dict[str, list[str]] = {}
        for name, broker in self._brokers.items():
            if broker:
                asked.setdefault(broker, []).append(name)
        looks = (self._watchers.of(b).refresh(names, _TIMEOUT) for b, names in asked.items())
        await asyncio.gather(*looks, self.refresh_side_queues())

    async def refresh_side_queues(
        self, longest_pause: float = 60, among: Container[str] | None = None
    ) -> None:
        hints = {n: hint for n, hint in self._side_queues.items() if among is None or n in among}
        if hints:
            rabbitmq = self._watchers.amqp
            await rabbitmq.refresh(rabbitmq.worth_asking(hints, longest_pause), _TIMEOUT)

    def described(self) -> list[dict[str, Any]]:
        return [self._describe(name) for name in sorted(self._brokers)]

    def warnings(self) -> Iterator[str]:
        rabbitmq = self._watchers.amqp
        yield from rabbitmq.mismatches
        for queue in self.described():
            name = queue["name"]
            if self._brokers[name] == "amqp" and rabbitmq.is_missing(name):
                yield f"there is no queue named {name}"
            if dead := queue.get("dead"):
                yield f"{name} has {_count(dead, 'dead letter')}{_try('dead list', name)}"
        strays = {name: f"that {x} could not route" for name, x in self._alternates.items()}
        strays[UNDELIVERED] = "whose destination was deleted during a delay"
        for name, why in strays.items():
            if name in self._side_queues and (depth := rabbitmq.depth(name)) and depth.ready:
                count = _count(depth.ready, "message")
                yield f"{name} holds {count} {why}{_try('queues peek', name)}"

    def _describe(self, name: str) -> dict[str, Any]:
        broker = self._brokers[name]
        depth = self._watchers.of(broker).depth(name) if broker else None
        figures: dict[str, Any] = dict.fromkeys(("ready", "unacked", "consumers"))
        figures |= depth.figures if depth else {}
        watched = [self._watched[name]] if name in self._watched else []
        figures |= traffic(watched, figures["ready"])._asdict()
        if broker == "beanstalk":
            figures = figures | {key: figures.get(key) for key in TUBE_FIGURES}
            figures |= {"unacked": figures["reserved"], "dead": figures["buried"]}
        elif dead := self._watchers.amqp.depth(dead_queue(name)):
            figures["dead"] = dead.ready
        return {"name": name, **figures}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _try(command: str, queue: str) -> str:
    return f"\n  try: amqpmgr {command} {shlex.quote(queue)}"
