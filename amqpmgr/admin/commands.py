"""Checks the arguments of each command, and carries it out."""

import base64
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from amqpmgr.admin.broker import Broker
from amqpmgr.admin.cron_runs import CronRuns
from amqpmgr.admin.jobs import JobCommands
from amqpmgr.admin.messages import MOST_LISTED, Messages
from amqpmgr.brokers.base import MessageFilter
from amqpmgr.brokers.rabbitmq.management import Management
from amqpmgr.brokers.routing import RoutingProducer
from amqpmgr.config.destinations import Destinations
from amqpmgr.control.arguments import Arguments
from amqpmgr.control.protocol import Json, Request
from amqpmgr.jobs.enqueuer import Enqueuer
from amqpmgr.message.options import PublishOptions
from amqpmgr.message.serializers import content_type_of_text
from amqpmgr.util.errors import Error, UsageError

_USUALLY_LISTED = 20
_SOME = ("queue", "ids", "limit")
_ARGUMENTS = {
    "publish": ("queue", "body", "body_base64", "unique", *PublishOptions.__annotations__),
    "cancel": ("queue", "id"),
    "dead list": _SOME,
    "dead retry": _SOME,
    "dead purge": _SOME,
    "queues peek": _SOME,
    "queues move": (*_SOME, "to"),
    "queues purge": _SOME,
    "jobs list": ("name", "state", "since", "before", "limit"),
    "jobs show": ("id",),
    "jobs revoke": ("ids", "terminate"),
    "jobs retry": ("ids", "lost"),
    "broker consumers": ("queue",),
    "broker close": ("name",),
    "broker set-policy": ("name", "pattern", "definition", "apply_to", "priority"),
    "broker clear-policy": ("name",),
    "broker mirror": ("name", "pattern", "copies"),
}


class Admin:
    """Safe across threads."""

    def __init__(self, destinations: Destinations) -> None:
        self.destinations = destinations
        self._enqueuer = Enqueuer(RoutingProducer(destinations))
        self.jobs = JobCommands(self._enqueuer)
        self.crons = CronRuns(self._enqueuer)
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def run(self, request: Request, processes: Mapping[int, str]) -> Json:
        given = {name: value for name, value in request.arguments.items() if value is not None}
        arguments = Arguments(request, _ARGUMENTS.get(request.command, ()))
        group, _, action = request.command.partition(" ")
        try:
            if group == "broker":
                broker = Broker(Management(self.destinations.amqp), processes)
                return self._on_broker(broker, action, arguments, given)
            if group == "jobs":
                return self.jobs.run(action, arguments, given)
            if group == "publish":
                return self._publish(arguments, given)
            if group == "cancel":
                return self._cancel(arguments.word("queue"), arguments.word("id"))
            # One pass would not see the messages that another is holding.
            turn = self._turns.setdefault(str(given.get("queue")), threading.Lock())
            with turn, Messages(self.destinations) as messages:
                return self._on_messages(messages, group == "dead", action, arguments, given)
        except ValueError as error:
            raise UsageError(f"{request.command}: {error}") from None

    def close(self) -> None:
        self._enqueuer.close()

    def _publish(self, arguments: Arguments, given: dict[str, Any]) -> Json:
        queue = arguments.word("queue")
        if ("body" in given) == ("body_base64" in given):
            raise UsageError("publish needs either a body or a body_base64")
        options: Any = {k: v for k, v in given.items() if k in PublishOptions.__annotations__}
        if "body_base64" in given:
            body = base64.b64decode(arguments.word("body_base64"), validate=True)
        else:
            body = given["body"]
        is_typed = "serializer" in given or not self._enqueuer.producer.of(queue).has_headers
        if isinstance(body, str) and not is_typed:
            options.setdefault("content_type", content_type_of_text(body.encode()))
        job_id, is_new = self._enqueuer.publish(queue, body, options, given.get("unique"))
        return {"id": job_id, "duplicate": not is_new} if "unique" in given else {"id": job_id}

    def _cancel(self, queue: str, job_id: str) -> Json:
        if not self._enqueuer.cancel(queue, job_id):
            raise Error(f"no job {job_id} waits in {queue}; it may have started")
        return {"done": f"cancelled job {job_id}"}

    def _on_broker(self, broker: Broker, action: str, arguments: Arguments, given: Json) -> Json:
        match action:
            case "health":
                return broker.health()
            case "connections":
                return broker.connections()
            case "consumers":
                queue = "queue" in given and arguments.word("queue")
                return broker.consumers(self.destinations.copies(queue) if queue else None)
            case "policies":
                return broker.policies()
            case "close":
                return broker.close(arguments.word("name"))
            case "clear-policy":
                return broker.clear_policy(arguments.word("name"))
            case "mirror":
                name, pattern = str(given.get("name", "mirror")), arguments.word("pattern")
                return broker.mirror(name, pattern, arguments.number("copies", 1))
        if not isinstance(definition := given.get("definition"), dict):
            raise UsageError('a definition is an object such as {"max-length": 1000}')
        return broker.set_policy(
            arguments.word("name"),
            arguments.word("pattern"),
            definition,
            str(given.get("apply_to", "queues")),
            arguments.number("priority", 0) or 0,
        )

    def _on_messages(
        self, messages: Messages, is_dead: bool, action: str, arguments: Arguments, given: Json
    ) -> Json:
        if action == "list" and "queue" not in given:
            return messages.dead_counts() if is_dead else messages.depths()
        queue, ids = arguments.word("queue"), arguments.names("ids")
        limit = arguments.number("limit", 0)
        if action in ("list", "peek"):
            if limit is None:
                limit = _USUALLY_LISTED if ids is None else MOST_LISTED
            if limit > MOST_LISTED:
                raise UsageError(f"limit may be {MOST_LISTED} at most")
            return messages.look(queue, is_dead, MessageFilter(ids, limit))
        if action == "purge":
            has_jobs = not is_dead and self.jobs.are_waiting_in(queue)
            on_job = partial(self.jobs.note_gone, "purged") if has_jobs else None
            return messages.purge(queue, is_dead, MessageFilter(ids, limit), on_job)
        if action == "retry":
            return messages.retry(queue, MessageFilter(ids, limit))
        to = arguments.word("to")
        has_jobs = self.destinations.is_tube(queue) and self.jobs.are_waiting_in(queue)
        on_job = partial(self.jobs.note_gone, f"moved to {to}") if has_jobs else None
        return messages.move(queue, to, MessageFilter(ids, limit), on_job)
