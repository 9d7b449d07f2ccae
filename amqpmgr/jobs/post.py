"""Gets a job's message into its queue or tube, in a way that lets a worker find its record."""

from contextlib import suppress
from typing import Any

import greenstalk

from amqpmgr.digests import random_hex
from amqpmgr.errors import ServerError
from amqpmgr.jobs.job import STATES, Job
from amqpmgr.jobs.parcel import Parcel, alias_of
from amqpmgr.jobs.store import Store
from amqpmgr.messaging import headers
from amqpmgr.messaging.batch import Batch, PublishError
from amqpmgr.messaging.client import Sender

_WHILE_IT_IS_RECORDED = 10  # seconds of delay, which a kick ends


class BrokerPost:
    def __init__(self, sender: Sender, store: Store) -> None:
        self._sender = sender
        self._store = store

    def send(self, job_id: str, parcel: Parcel, delay: float) -> None:
        if self._sender._destinations.is_tube(parcel.queue):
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
            with self._sender._lines.borrow() as line:  # a task's queue is made on first use
                for name in self._sender._destinations.copies(queue):
                    line.queues.ensure(name)
            self._publish(queue, body, options)

    def may_have_lost(self, job: Job, parcel: Parcel) -> bool:
        destinations = self._sender._destinations
        if destinations.is_tube(parcel.queue):
            return not self.is_in_tube(job)
        with self._sender._lines.borrow() as line:
            depths = map(line.queues.depth, destinations.copies(parcel.queue))
            return not any(depth and depth.ready for depth in depths)

    def is_in_tube(self, job: Job) -> bool:
        """A server that has lost its jobs gives their numbers to others."""
        with self._sender._tubes.borrow() as tubes, tubes.talking() as client:
            try:
                found = client.peek(job.tube_id or 0)
                tube = str(client.stats_job(found)["tube"])
            except greenstalk.NotFoundError:
                return False
        alias = alias_of(str(found.id), tube, found.body)
        return alias == job.alias and self._store.find(alias) == job.id

    def _publish(self, queue: str, body: bytes, options: dict[str, Any]) -> Batch:
        batch = self._sender._batch(queue, [body], options)
        batch.options.serializer = None  # the body has been through it
        return self._sender._send(batch)

    def _put(self, job_id: str, parcel: Parcel, delay: float) -> None:
        """Held back at first, or a worker could take it before the record has its number."""
        options: Any = {**parcel.options, "delay": delay or _WHILE_IT_IS_RECORDED}
        batch = self._publish(parcel.queue, parcel.body, options)
        number = int(batch.last_id)
        fields = {"alias": alias_of(batch.last_id, batch.last_key, parcel.body), "tube_id": number}
        with suppress(ServerError):  # it is in the tube, and gets a record when it starts
            self._store.put(job_id, fields, {"state": STATES})
        with (
            suppress(ServerError),
            self._sender._tubes.borrow() as tubes,
            tubes.talking() as client,
        ):
            if not delay:
                client.kick_job(number)
