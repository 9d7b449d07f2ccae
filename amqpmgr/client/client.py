"""The public client: it publishes, and keeps the record of what is a job."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, Unpack
from uuid import UUID

from amqpmgr.brokers.producer import Producer
from amqpmgr.config.destinations import Destinations, Service
from amqpmgr.config.jobs import StoreAddress
from amqpmgr.jobs.enqueuer import Enqueuer, Submission, new_id
from amqpmgr.jobs.model import WAITING, Job, StoredMessage, preview
from amqpmgr.jobs.publisher import JobPublisher
from amqpmgr.jobs.repository import JobRepository
from amqpmgr.jobs.stores.base import open_store
from amqpmgr.jobs.task_message import arguments_text, task_message
from amqpmgr.message.batch import PublishError
from amqpmgr.message.hooks import Hooks
from amqpmgr.message.options import PublishOptions
from amqpmgr.message.serializers import encode
from amqpmgr.util.errors import Error, ServerError


class Client(Producer):
    """It connects on first use, and again whenever it has to. It never repeats a message."""

    def __init__(
        self,
        url: str = "amqp://127.0.0.1",
        *,
        timeout: float = 10.0,
        confirm: bool = True,
        persistent: bool = True,
        serializer: str | None = None,
        hooks: Iterable[Hooks] = (),
        store: str | os.PathLike[str] | None = None,
    ) -> None:
        """`timeout` limits each wait for the server. `store` is a Redis URL or a SQLite file."""
        super().__init__(url, timeout, confirm, persistent, serializer, hooks)
        if store:
            self._destinations = replace(self._destinations, store=StoreAddress.parse(store))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] | None = None, **options: Any) -> Self:
        """Uses the servers and queues of that amqp.ini, or of the one that the CLI would find."""
        from amqpmgr.config.loader import load_destinations
        from amqpmgr.config.locations import find_config

        client, found = cls(**options), load_destinations(find_config(os.fspath(path or "")))
        client._use(replace(found, store=client._destinations.store or found.store))
        return client

    def publish(
        self,
        queue: str,
        body: Any,
        *,
        unique: str | int | UUID | None = None,
        **options: Unpack[PublishOptions],
    ) -> str:
        """Returns the message's id once the broker has it, or raises `PublishError`.

        While a job of that queue with the same `unique` key waits or runs, it returns that id.
        """
        if unique is None and not self._is_recorded(queue, options):
            return super().publish(queue, body, **options)
        return self._submit(queue, body, options, unique).id

    def publish_many(
        self, queue: str, bodies: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> int:
        """Keeps many in flight. Returns how many; a `PublishError` says which failed."""
        if not self._is_recorded(queue, options) or not self._destinations.is_tube(queue):
            return super().publish_many(queue, bodies, **options)
        self._batch(queue, bodies, options)  # checks the arguments
        count, rest = 0, iter(bodies)
        for count, body in enumerate(rest, 1):
            try:
                self._submit(queue, body, options, None)
            except PublishError as error:
                error._place_in_batch(count - 1, body, rest)
                raise
        return count

    def cancel(self, queue: str, job_id: str | int) -> bool:
        """Deletes a job that is ready or delayed in a tube. False if it has started or is gone."""
        if str(job_id).isdecimal() or not self._is_recorded(queue, {}):
            return super().cancel(queue, job_id)
        job = self._repository.get(str(job_id))
        job = self._revoke(job.id, False) if job and job.state in WAITING else None
        return bool(job and job.state in WAITING)

    def close(self) -> None:
        super().close()
        if "_repository" in vars(self):
            self._repository.store.close()

    @cached_property
    def _repository(self) -> JobRepository:
        if not self._destinations.store:
            raise Error("this needs a job store: use from_config, or give store=")
        return JobRepository(open_store(self._destinations.store))

    @property
    def _publisher(self) -> JobPublisher:
        return JobPublisher(self, self._repository.store)

    @property
    def _enqueuer(self) -> Enqueuer:
        return Enqueuer(self._repository, self._publisher)

    def _is_recorded(self, queue: str, options: Mapping[str, Any]) -> bool:
        return self._destinations.is_recorded(queue) and not options.get("exchange")

    def _submit(
        self,
        queue: str,
        body: Any,
        given: Mapping[str, Any],
        unique: object,
        job_id: str | None = None,
        task: str | None = None,
    ) -> Submission:
        options = self._batch(queue, [body], given).options
        if options.exchange:
            raise ValueError("unique is for one queue, and an exchange may reach several")
        if unique not in (None, job_id) and not self._destinations.can_end_jobs(queue):
            raise ValueError(
                f"nothing would free a unique key on {queue}; that needs a function or exec "
                "consumer, and on a tube record = yes"
            )
        content, content_type = encode(body, None if task else options.serializer)
        kept = vars(options) | {"delay": None, "serializer": None, "exchange": None}
        kept["key"] = options.key(body) if callable(options.key) else options.key
        if not self._destinations.is_tube(queue):
            kept["content_type"] = options.content_type or content_type
        parcel = StoredMessage(queue, content, {k: v for k, v in kept.items() if v is not None})
        arguments = arguments_text(content) if task else preview(content)
        return self._enqueuer.submit(
            job_id or new_id(), task or queue, arguments, parcel, options.delay, unique
        )

    def _submit_task(
        self,
        task: str,
        call: tuple[Sequence[object], Mapping[str, object]],
        queue: str,
        options: Mapping[str, Any],
        unique: object,
        job_id: str | None = None,
    ) -> Submission:
        if self._destinations.is_tube(queue):
            raise ValueError(f"{queue} is a tube, and a task needs headers")
        job_id = job_id or new_id()
        body, labels = task_message(task, job_id, *call)
        return self._submit(queue, body, {**options, **labels}, unique, job_id, task)

    def _revoke(self, job_id: str, terminate: bool) -> Job | None:
        """Returns the job as it was."""
        job = self._repository.get(job_id)
        if job and job.is_active and self._destinations.service(job.queue or "") == Service.COMMAND:
            raise Error(f"cannot revoke job {job_id}: the command on {job.queue} reads no records")
        job = self._repository.revoke(job_id, terminate)
        with suppress(ServerError):  # it is revoked all the same, so a worker will drop it
            if job and job.state in WAITING and job.tube_id and self._publisher.is_in_tube(job):
                super().cancel(str(job.queue), job.tube_id)
        return job


def client_for(destinations: Destinations, **options: Any) -> Client:
    client = Client(**options)
    client._use(destinations)
    return client
