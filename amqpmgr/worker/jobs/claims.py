"""Finds the record of a delivered message, and marks it as started unless it must not run."""

import copy
import time
from collections.abc import Callable
from functools import partial

from amqpmgr.brokers.base import AnyDelivery
from amqpmgr.jobs.enqueuer import new_id
from amqpmgr.jobs.model import (
    PENDING,
    REVOKED,
    STARTED,
    SUCCESS,
    WAITING,
    Job,
    StoredMessage,
    alias_of,
    preview,
)
from amqpmgr.jobs.repository import Fields, JobRepository, entering
from amqpmgr.jobs.task_message import arguments_text
from amqpmgr.worker.jobs.run import JobRun

_POLL = 0.2


class Claim:
    """`task` is the name and id from a task's headers."""

    def __init__(
        self, repository: JobRepository, delivery: AnyDelivery, task: tuple[str, str] | None
    ) -> None:
        self._repository = repository
        self._delivery = delivery
        self._message = copy.copy(delivery.message)  # as it came: the handler may change it
        self._message.headers = dict(delivery.message.headers)
        self._task = task
        self._alias: str | None = None
        self._is_fresh = False  # it has most likely no record yet
        self.job_id = delivery.job_id or (task[1] if task else self._recognised())

    def refusal(self) -> str | None:
        """Why it will never run. It saves such a message from waiting under a limit."""
        job = None if self._is_fresh else self._repository.get(self.job_id)
        return self._refusal(job) if job else None

    def postpone(self, delay: float) -> None:
        store, due = self._repository.store, {"due": time.time() + delay}
        if not store.put(self.job_id, due, {"state": WAITING}):
            store.put(self.job_id, self._new() | entering(PENDING) | due, {"state": [None]})

    def expire(self) -> None:
        revoked = entering(REVOKED, error="it expired")
        if not self._repository.store.put(self.job_id, revoked, {"state": WAITING}):
            self._repository.store.put(self.job_id, self._new() | revoked, {"state": [None]})

    def start(self, run: JobRun, where: Fields, wait: Callable[[float], None]) -> str | None:
        """Returns why it must not run, if so."""
        store, mark = self._repository.store, self._delivery.job_copy
        while True:
            run.job_id = self.job_id
            fields = entering(STARTED, owner=run.token, copy=mark, seconds=None, **where)
            fields |= {"started": fields["updated"], "attempts": run.attempt.number}
            fields["is_acked"] = self._delivery.is_acked
            run.new_record = partial(self._new_with, fields)
            if self._delivery.job_id:
                if store.put(self.job_id, fields, {"state": WAITING, "copy": (None, mark)}):
                    return None
            elif store.put(self.job_id, self._new() | fields, {"state": [None]}):
                return None
            if not (job := self._repository.get(self.job_id)):
                if store.put(self.job_id, self._new() | fields, {"state": [None]}):
                    return None
            elif job.state == STARTED and job.owner == run.token:
                return None
            elif refusal := self._refusal(job):
                run.job_id = None
                return refusal
            elif self._alias and job.state == SUCCESS:  # that may have been a twin
                self.job_id = new_id()
            elif job.state == STARTED:  # its worker has lost the broker, or may have died
                wait(_POLL)
            elif self._repository.replace(job, fields | {"revoked": None}):
                return None

    def _refusal(self, job: Job) -> str | None:
        delivery = self._delivery
        if job.state == REVOKED:
            return "it was revoked"
        if job.copy and delivery.job_copy and job.copy != delivery.job_copy:
            return "another copy of its message has run it"
        # Celery's callers may use an id again, and a fanout gives it to several queues.
        is_same = delivery.job_id or (self._task and delivery.message.redelivered)
        is_here = delivery.job_copy or job.queue == delivery.message.queue
        return "it has already succeeded" if job.state == SUCCESS and is_same and is_here else None

    def _recognised(self) -> str:
        """The id for a message that carries none. A likeness never keeps it from running."""
        message, put_at = self._message, self._delivery.put_at
        self._alias = alias_of(message.message_id, message.queue, message.body)
        job = self._repository.holder(self._alias) if put_at or message.redelivered else None
        # A server that has lost its jobs gives their numbers to later ones.
        if job and job.state != SUCCESS and not (put_at and job.finished and put_at > job.finished):
            return job.id
        self._is_fresh = True
        return new_id()

    def _new_with(self, fields: Fields) -> Fields:
        return self._new() | fields

    def _new(self) -> Fields:
        message, task = self._message, self._task
        options: Fields = {"priority": message.priority}
        fields: Fields = {"alias": self._alias, "queue": message.queue, "created": time.time()}
        if self._delivery.put_at:
            options = {"priority": min(max(message.priority or 0, 0), 255)}
            fields["tube_id"] = int(message.message_id or 0)
        else:
            options |= {"headers": message.headers, "content_type": message.content_type}
            # The first release cannot retry a job that has this option, and Celery's need none.
            if message.content_encoding not in (None, "utf-8"):
                options["content_encoding"] = message.content_encoding
        return fields | {
            "name": task[0] if task else message.queue,
            "arguments": arguments_text(message.body) if task else preview(message.body),
            "parcel": StoredMessage(message.queue, message.body, options).packed(),
        }
