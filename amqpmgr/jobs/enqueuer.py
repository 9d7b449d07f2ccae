"""Records a job and publishes it, in such a way that no crash between the two loses it."""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol

from amqpmgr.config.kinds import MAX_DELAY
from amqpmgr.jobs.model import FAILURE, MAX_KEPT_SIZE, PENDING, REVOKED, WAITING, Job, StoredMessage
from amqpmgr.jobs.repository import Fields, JobRepository, entering, is_just_sent
from amqpmgr.jobs.stores.base import Expected
from amqpmgr.util.errors import Error, ServerError

_MAX_KEY_SIZE = 1000
_MAY_BE_LOST_AFTER = 10.0
_POLL = 0.02
_NOT_PUBLISHED = "it could not be published"

log = logging.getLogger("amqpmgr")


class Post(Protocol):
    def send(self, job_id: str, parcel: StoredMessage, delay: float) -> None: ...

    def send_again(self, job: Job, parcel: StoredMessage, delay: float) -> None: ...

    def has_lost(self, job: Job) -> bool: ...

    def may_have_lost(self, job: Job) -> bool: ...


class Submission(NamedTuple):
    id: str
    is_new: bool


class Enqueuer:
    """A job may be published twice, since its worker runs only one of the copies."""

    def __init__(self, repository: JobRepository, publisher: Post) -> None:
        self._repository = repository
        self._publisher = publisher

    def submit(
        self,
        job_id: str,
        name: str,
        arguments: str,
        parcel: StoredMessage,
        delay: float,
        unique: object,
    ) -> Submission:
        """Gives an earlier job instead if that has this id, or is active and has this key."""
        now, packed = time.time(), parcel.packed()
        fields = entering(PENDING, name=name, queue=parcel.queue, arguments=arguments)
        fields |= {"created": now, "sent": now, "due": now + delay, "parcel": packed}
        if unique is not None:
            fields |= _unique_fields(name, unique, packed)
        while True:
            try:
                if self._repository.store.put(job_id, fields, {"state": [None]}):
                    break
            except ServerError as error:
                if unique is not None:
                    raise
                log.warning("job %s has no record until it starts: %s", job_id, error)
                break
            earlier = self._repository.get(job_id)
            if earlier and earlier.state == REVOKED and earlier.error == _NOT_PUBLISHED:
                if self._repository.replace(earlier, fields | {"error": None}):
                    break
                earlier = None
            earlier = earlier or (
                self._repository.holder(fields["key"]) if "key" in fields else None
            )
            if earlier and (earlier.is_active or earlier.id == job_id) and self._is_safe(earlier):
                return Submission(earlier.id, False)
        try:
            self._publisher.send(job_id, parcel, delay)
        except BaseException:
            with suppress(ServerError):  # if it has arrived after all, it must not run
                given_up = entering(REVOKED, error=_NOT_PUBLISHED)
                self._repository.store.put(job_id, given_up, {"state": [PENDING], "sent": [now]})
            raise
        if unique is not None:
            self._note_queued(job_id)
        return Submission(job_id, True)

    def retry(self, job: Job) -> None:
        """Of one that has failed, was revoked, or whose message is lost."""
        if not job.parcel:
            hint = f"; try: amqpmgr dead list {job.queue}" if job.queue else ""
            raise Error(f"the message of job {job.id} was not kept{hint}")
        is_over = job.state in (FAILURE, REVOKED)
        if not is_over and not (job.state in WAITING and self._publisher.may_have_lost(job)):
            raise Error(
                f"job {job.id} is {job.state}; only a failed, revoked or lost one can rerun"
            )
        if not self._send_again(job, job.parcel, _pending_again(job)):
            raise Error(f"job {job.id} has just changed, or another job now has its unique key")

    def retry_lost(self) -> Iterator[str]:
        """Publishes each waiting job that is known to have no message, and yields its id."""
        for page in self._repository.pages(WAITING):
            for job in filter(self._publisher.has_lost, page):
                whole = self._repository.get(job.id)
                packed = whole.parcel if whole else None
                if packed and self._send_again(job, packed, _pending_again(job)):
                    yield job.id

    def _is_safe(self, job: Job) -> bool:
        """Whether it has run, runs or is in its queue. False means that it needs another look."""
        if job.state not in WAITING or not job.parcel:
            return True
        if job.state == PENDING and job.is_queued is False:
            if is_just_sent(job):
                time.sleep(_POLL)
                return False
        elif not _is_overdue(job) or not self._publisher.may_have_lost(job):
            return True
        return self._send_again(job, job.parcel, {})

    def _send_again(self, job: Job, packed: str, fields: Fields) -> bool:
        """Returns False if the job has changed. If the publish fails, the record is put back."""
        now = time.time()
        delay = _delay_left(job, now) if job.state in WAITING else 0
        fields = {"state": job.state, "updated": min(job.updated, now)} | fields
        fields |= {"sent": now, "due": now + delay, "is_queued": False, "copy": None}
        if not self._repository.replace(job, fields):
            return False
        try:
            self._publisher.send_again(job, StoredMessage.unpack(packed), delay)
        except BaseException:
            former = {name: getattr(job, name) for name in fields if name != "key"}
            untouched: Expected = {"state": [fields["state"]], "sent": [now], "owner": [job.owner]}
            with suppress(ServerError):  # it then counts as lost, since it is not queued
                self._repository.store.put(job.id, former, untouched)
            raise
        self._note_queued(job.id)
        return True

    def _note_queued(self, job_id: str) -> None:
        with suppress(ServerError):  # the next publisher then sends a copy
            self._repository.store.put(job_id, {"is_queued": True}, {"is_queued": [False]})


def new_id() -> str:
    return str(uuid.uuid4())


def _pending_again(job: Job) -> Fields:
    return entering(PENDING, key=job.key, revoked=None)


def _is_overdue(job: Job) -> bool:
    """Also true of a record that was written in the future, as its times then say nothing."""
    now = time.time()
    is_from_the_future = max(job.sent or 0, job.updated) - now > _MAY_BE_LOST_AFTER
    return is_from_the_future or now - max(job.due or 0, job.sent or 0) >= _MAY_BE_LOST_AFTER


def _delay_left(job: Job, now: float) -> float:
    """If the clock has been set back, the delay counts from when the record was written."""
    return min(max((job.due or 0) - max(now, job.sent or 0, job.updated), 0), MAX_DELAY)


def _unique_fields(name: str, unique: object, packed: str | None) -> Fields:
    if type(unique) not in (str, int, uuid.UUID) or not 0 < len(str(unique)) <= _MAX_KEY_SIZE:
        raise ValueError(f"unique must be text of 1 to {_MAX_KEY_SIZE} characters, or a number")
    if not str(unique).isprintable():
        raise ValueError("unique must be printable text")
    if not packed:
        raise ValueError(f"a unique message may have {MAX_KEPT_SIZE >> 20} MiB at most")
    return {"unique": str(unique), "key": f"unique {len(name)} {name} {unique}", "is_queued": False}
