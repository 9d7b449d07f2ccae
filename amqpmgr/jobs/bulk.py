"""Records and publishes many calls of one task, with one store write for each chunk of them."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from amqpmgr.jobs.enqueuer import Enqueuer, NewJob
from amqpmgr.jobs.publisher import job_headers
from amqpmgr.message.batch import Outgoing, PublishBatch, PublishError, PublishOutcome
from amqpmgr.util.errors import ServerError

# Redis serves nobody else while it writes a chunk, and SQLite lets nobody else write.
_CHUNK_JOBS, _CHUNK_BYTES = 1000, 1024 * 1024

log = logging.getLogger("amqpmgr")


class _Entry(NamedTuple):
    position: int
    call: Any  # as the caller gave it
    job: NewJob


class BulkEnqueuer:
    """Serves one call of `enqueue`. Its jobs must differ only in their ids and arguments."""

    def __init__(self, enqueuer: Enqueuer) -> None:
        self.published: dict[int, str] = {}  # the id of each job that the broker has, by position
        self._producer = enqueuer.producer
        self._repository = enqueuer.repository

    def enqueue(self, calls: Iterable[Any], describe: Callable[[Any], NewJob]) -> None:
        """Stops after the first chunk with a failure. The calls before a bad one are published."""
        rest = iter(calls)
        while True:
            chunk, size, taken, mistake = list[_Entry](), 0, [], None
            try:
                for position, call in enumerate(rest, len(self.published)):
                    taken = [call]
                    chunk.append(_Entry(position, call, job := describe(call)))
                    taken, size = [], size + len(job.message.body)
                    if len(chunk) == _CHUNK_JOBS or size >= _CHUNK_BYTES:
                        break
            except Exception as error:
                mistake = error
            try:
                if chunk:
                    self._enqueue_chunk(chunk)
            except PublishError as error:
                error.unsent = itertools.chain(error.unsent, taken, rest)
                if mistake:
                    raise error from mistake
                raise
            if mistake:
                mistake.add_note(f"the {len(self.published)} calls before this were published")
                raise mistake
            if not chunk:
                return

    def _enqueue_chunk(self, chunk: list[_Entry]) -> None:
        now = time.time()
        try:
            self._repository.create_many({each.job.id: each.job.record(now) for each in chunk})
        except ServerError as error:
            log.warning("%d jobs have no record until they start: %s", len(chunk), error)
        try:
            try:
                self._publish(chunk)
            except PublishError as error:
                if error.unroutable.keys() != {each.position for each in self._left(chunk)}:
                    raise
                try:  # a task's queue is created on first use
                    self._producer.rabbitmq.create_if_missing(chunk[0].job.message.queue)
                except ServerError as refusal:
                    raise error from refusal
                self._publish(self._left(chunk))
        except BaseException:
            with suppress(ServerError):
                self._repository.abandon([each.job.id for each in self._left(chunk)], now)
            raise

    def _left(self, chunk: list[_Entry]) -> list[_Entry]:
        return [each for each in chunk if each.position not in self.published]

    def _publish(self, entries: list[_Entry]) -> None:
        first, bodies = entries[0].job.message, [each.job.message.body for each in entries]
        plain = self._producer.batch(first.queue, bodies, first.options)
        batch = _JobBatch(plain, entries, self.published)
        try:
            self._producer.send(batch)
        except PublishError as error:
            unsent = len(list(error.unsent))
            error.unsent = (each.call for each in entries[len(entries) - unsent :])
            raise
        finally:  # a client that asks for no confirms knows only what it has sent
            sent = entries[: batch.unconfirmed]
            self.published.update((each.position, each.job.id) for each in sent)


class _JobBatch(PublishBatch):
    """Gives each message the id and headers of its job, and its position among all the calls."""

    def __init__(
        self, plain: PublishBatch, entries: list[_Entry], published: dict[int, str]
    ) -> None:
        vars(self).update(vars(plain))
        self.options.serializer = None  # the bodies have already been serialized
        self.confirmed = len(published)
        self._entries = entries
        self._published = published

    def messages(self, ids: Iterator[str | None]) -> Iterator[Outgoing]:
        for outgoing in super().messages(each.job.id for each in self._entries):
            if not outgoing.message:
                self._label(outgoing)
            yield outgoing

    def record_outcome(self, outgoing: Outgoing, outcome: PublishOutcome, reason: str = "") -> None:
        if outcome == "confirmed":
            self._published[outgoing.position] = str(outgoing.id)
        super().record_outcome(outgoing, outcome, reason)

    def _run_hooks(self, outgoing: Outgoing) -> None:
        self._label(outgoing)
        super()._run_hooks(outgoing)

    def _label(self, outgoing: Outgoing) -> None:
        outgoing.position, outgoing.item, job = self._entries[outgoing.position]
        outgoing.headers = job_headers(job.id, job.message)
