"""Records a job and publishes it, in such a way that no crash between the two loses it."""

import logging
import time
import uuid
from contextlib import suppress
from typing import NamedTuple, Protocol

from amqpmgr.errors import Error, ServerError
from amqpmgr.jobs.job import FAILURE, MAX_KEPT_SIZE, PENDING, REVOKED, WAITING, Job
from amqpmgr.jobs.ledger import Fields, Ledger, entering
from amqpmgr.jobs.parcel import Parcel

_MAX_KEY_SIZE = 1000
_PUBLISHER_IS_DEAD_AFTER = 5.0
_MAY_BE_LOST_AFTER = 10.0
_POLL = 0.02
_NOT_PUBLISHED = "it could not be published"

log = logging.getLogger("amqpmgr")


class Post(Protocol):
    def send(self, job_id: str, parcel: Parcel, delay: float) -> None: ...

    def may_have_lost(self, job: Job, parcel: Parcel) -> bool: ...


class Submission(NamedTuple):
    id: str
    is_new: bool


class Submitter:
    """A job may be published twice, since its worker runs only one of the copies."""

    def __init__(self, ledger: Ledger, post: Post) -> None:
        self._ledger = ledger
        self._post = post

    def submit(
        self, job_id: str, name: str, arguments: str, parcel: Parcel, delay: float, unique: object
    ) -> Submission:
        """Gives an earlier job instead if that has this id, or is active and has this key."""
        now, packed = time.time(), parcel.packed()
        fields = entering(PENDING, name=name, queue=parcel.queue, arguments=arguments)
        fields |= {"created": now, "sent": now, "due": now + delay, "parcel": packed}
        if unique is not None:
            fields |= _unique_fields(name, unique, packed)
        while True:
            try:
                if self._ledger.store.put(job_id, fields, {"state": [None]}):
                    break
            except ServerError as error:
                if unique is not None:
                    raise
                log.warning("job %s has no record until it starts: %s", job_id, error)
                break
            earlier = self._ledger.get(job_id)
            if earlier and earlier.state == REVOKED and earlier.error == _NOT_PUBLISHED:
                if self._ledger.replace(earlier, fields | {"error": None}):
                    break
                earlier = None
            earlier = earlier or (self._ledger.holder(fields["key"]) if "key" in fields else None)
            if earlier and (earlier.is_active or earlier.id == job_id) and self._is_safe(earlier):
                return Submission(earlier.id, False)
        try:
            self._send(job_id, parcel, delay, must_confirm=unique is not None)
        except BaseException:
            with suppress(ServerError):  # if it has arrived after all, it must not run
                given_up = entering(REVOKED, error=_NOT_PUBLISHED)
                self._ledger.store.put(job_id, given_up, {"state": [PENDING], "sent": [now]})
            raise
        return Submission(job_id, True)

    def retry(self, job: Job) -> None:
        """Of one that has failed, was revoked, or whose message is lost."""
        if not job.parcel:
            hint = f"; try: amqpmgr dead list {job.queue}" if job.queue else ""
            raise Error(f"the message of job {job.id} was not kept{hint}")
        is_over = job.state in (FAILURE, REVOKED)
        if not is_over and not (job.state in WAITING and self._may_be_lost(job, job.parcel)):
            raise Error(
                f"job {job.id} is {job.state}; only a failed, revoked or lost one can rerun"
            )
        if not self._send_again(job, job.parcel, entering(PENDING, key=job.key, revoked=None)):
            raise Error(f"job {job.id} has just changed, or another job now has its unique key")

    def _is_safe(self, job: Job) -> bool:
        """Whether it has run, runs or is in its queue. False means that it needs another look."""
        if job.state not in WAITING or not job.parcel:
            return True
        if job.state == PENDING and job.is_queued is False:
            if 0 <= time.time() - (job.sent or 0) < _PUBLISHER_IS_DEAD_AFTER:
                time.sleep(_POLL)
                return False
        elif time.time() - max(
            job.due or 0, job.sent or 0
        ) < _MAY_BE_LOST_AFTER or not self._may_be_lost(job, job.parcel):
            return True
        return self._send_again(job, job.parcel, {})

    def _may_be_lost(self, job: Job, packed: str) -> bool:
        return self._post.may_have_lost(job, Parcel.unpack(packed))

    def _send_again(self, job: Job, packed: str, fields: Fields) -> bool:
        now = time.time()
        delay = max((job.due or 0) - now, 0) if job.state in WAITING else 0
        fields = fields | {"sent": now, "due": now + delay, "is_queued": False, "copy": None}
        if not self._ledger.replace(job, fields):
            return False
        self._send(job.id, Parcel.unpack(packed), delay, must_confirm=True)
        return True

    def _send(self, job_id: str, parcel: Parcel, delay: float, must_confirm: bool) -> None:
        self._post.send(job_id, parcel, delay)
        if must_confirm:
            with suppress(ServerError):  # the next publisher then sends a copy
                self._ledger.store.put(job_id, {"is_queued": True}, {"is_queued": [False]})


def new_id() -> str:
    return str(uuid.uuid4())


def _unique_fields(name: str, unique: object, packed: str | None) -> Fields:
    if type(unique) not in (str, int, uuid.UUID) or not 0 < len(str(unique)) <= _MAX_KEY_SIZE:
        raise ValueError(f"unique must be text of 1 to {_MAX_KEY_SIZE} characters, or a number")
    if not str(unique).isprintable():
        raise ValueError("unique must be printable text")
    if not packed:
        raise ValueError(f"a unique message may have {MAX_KEPT_SIZE >> 20} MiB at most")
    return {"unique": str(unique), "key": f"unique {len(name)} {name} {unique}", "is_queued": False}
