"""Gets a job's message into its queue or tube, in a way that lets a worker find its record."""

import time
from contextlib import suppress
from typing import Any

import greenstalk

from amqpmgr.brokers.producer import Producer
from amqpmgr.jobs.model import PENDING, STATES, Job, StoredMessage, alias_of
from amqpmgr.jobs.repository import is_just_sent
from amqpmgr.jobs.stores.base import JobStore
from amqpmgr.message import headers
from amqpmgr.message.batch import PublishBatch, PublishError
from amqpmgr.util.digests import random_hex
from amqpmgr.util.errors import ServerError

_WHILE_IT_IS_RECORDED = 10  # seconds of delay, which a kick ends
_WHILE_IT_IS_BURIED = 2.0  # a worker records a failure first, and then buries the job
_POLL = 0.02


class JobPublisher:
    def __init__(self, producer: Producer, store: JobStore) -> None:
        self._producer = producer
        self._store = store

    def send(self, job_id: str, parcel: StoredMessage, delay: float) -> None:
        if self._producer._destinations.is_tube(parcel.queue):
            self._put(job_id, parcel, delay)
            return
        queue, body, given = parcel
        labels = {headers.JOB: job_id, headers.JOB_COPY: random_hex(4)}
        options: Any = {"message_id": job_id, **given, "delay": delay}
        options["headers"] = {**(given.get("headers") or {}), **labels}
        try:
            self._publish(queue, body, options)
        except PublishError as error:
            if not error.unroutable or "task" not in options["headers"]:
                raise
            with (
                self._producer._sessions.borrow() as session
            ):  # a task's queue is made on first use
                for name in self._producer._destinations.copies(queue):
                    session.queues.ensure(name)
            self._publish(queue, body, options)

    def send_again(self, job: Job, parcel: StoredMessage, delay: float) -> None:
        """Kicks a job that its tube still has, since a worker cannot tell two copies apart."""
        deadline = time.monotonic() + _WHILE_IT_IS_BURIED
        while (state := self._state_in_tube(job)) == "reserved" and time.monotonic() < deadline:
            time.sleep(_POLL)
        if job.tube_id and any(now.owner != job.owner for now in self._store.summaries([job.id])):
            return  # it has started meanwhile
        if state is None:
            self.send(job.id, parcel, delay)
        elif state == "buried" or (state == "delayed" and not delay):
            self._kick(job.tube_id or 0)

    def has_lost(self, job: Job) -> bool:
        """Whether a waiting job is known to have no message, or none was ever confirmed."""
        is_unconfirmed = job.state == PENDING and job.is_queued is False
        if not self._is_for_tube(job):
            return is_unconfirmed and not is_just_sent(job)
        is_being_put = (is_unconfirmed or not job.tube_id) and is_just_sent(job)
        return not is_being_put and not self.is_in_tube(job)

    def may_have_lost(self, job: Job) -> bool:
        """RabbitMQ cannot say whether it has one message, only whether the queue is empty."""
        if (is_lost := self.has_lost(job)) or self._is_for_tube(job):
            return is_lost
        with self._producer._sessions.borrow() as session:
            depths = map(session.queues.depth, self._producer._destinations.copies(str(job.queue)))
            return not any(depth and depth.ready for depth in depths)

    def is_in_tube(self, job: Job) -> bool:
        """A buried job does not count, as nothing will run it."""
        return self._state_in_tube(job) not in (None, "buried")

    def _is_for_tube(self, job: Job) -> bool:
        return self._producer._destinations.is_tube(str(job.queue))

    def _state_in_tube(self, job: Job) -> str | None:
        """A server that has lost its jobs gives their numbers to others."""
        if not job.tube_id or not self._is_for_tube(job):
            return None
        with self._producer._tubes.borrow() as tubes, tubes.talking() as client:
            try:
                found = client.peek(job.tube_id)
                stats = client.stats_job(found)
            except greenstalk.NotFoundError:
                return None
        alias = alias_of(str(found.id), stats["tube"], found.body)
        return stats["state"] if alias == job.alias and self._store.find(alias) == job.id else None

    def _publish(self, queue: str, body: bytes, options: dict[str, Any]) -> PublishBatch:
        batch = self._producer._batch(queue, [body], options)
        batch.options.serializer = None  # the body has been through it
        return self._producer._send(batch)

    def _put(self, job_id: str, parcel: StoredMessage, delay: float) -> None:
        """Held back at first, or a worker could take it before the record has its number."""
        options: Any = {**parcel.options, "delay": delay or _WHILE_IT_IS_RECORDED}
        batch = self._publish(parcel.queue, parcel.body, options)
        number = int(batch.last_id)
        fields = {"alias": alias_of(batch.last_id, batch.last_key, parcel.body), "tube_id": number}
        with suppress(ServerError):  # it is in the tube, and gets a record when it starts
            self._store.put(job_id, fields, {"state": STATES})
        if not delay:
            with suppress(ServerError):  # it then runs when its delay ends
                self._kick(number)

    def _kick(self, number: int) -> None:
        with (
            self._producer._tubes.borrow() as tubes,
            tubes.talking() as client,
            suppress(greenstalk.NotFoundError),  # somebody else has just kicked it
        ):
            client.kick_job(number)
