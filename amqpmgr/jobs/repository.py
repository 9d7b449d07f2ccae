"""The rules by which a job's record changes, for those who do not run it."""

import heapq
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from amqpmgr.config.kinds import MAX_DELAY
from amqpmgr.jobs.model import (
    ENDED,
    FAILURE,
    RETRY,
    REVOKED,
    STARTED,
    STATES,
    SUCCESS,
    WAITING,
    Job,
)
from amqpmgr.jobs.stores.base import JobGroup, JobStore
from amqpmgr.util.digests import digest

PROCESSES = "processes"  # the name under which each live worker holds a lease

Fields = dict[str, Any]

_DELETED_AT_ONCE = 500
_PAGE = 500
_PUBLISHER_IS_DEAD_AFTER = 5.0
_FOREVER = 1e15


class JobRepository:
    def __init__(self, store: JobStore) -> None:
        self.store = store

    def get(self, job_id: str) -> Job | None:
        """A job whose worker has died is never returned as STARTED."""
        job = next(iter(self.store.get([job_id])), None)
        if job and job.state == STARTED and self._disown([job]):
            return self.get(job_id)
        return job

    def holder(self, key: str) -> Job | None:
        job_id = self.store.find(key)
        return self.get(job_id) if job_id else None

    def replace(self, job: Job, fields: Fields) -> bool:
        """False if somebody else has changed it since it was read."""
        guarded = ("state", "updated", "owner", "revoked", "sent")
        return self.store.put(job.id, fields, {name: [getattr(job, name)] for name in guarded})

    def change(self, job_id: str, decide: Callable[[Job], Fields | None]) -> Job | None:
        """Returns the job as it was when `decide` last saw it."""
        while job := self.get(job_id):
            if not (fields := decide(job)) or self.replace(job, fields):
                break
        return job

    def revoke(self, job_id: str, terminate: bool) -> Job | None:
        def decide(job: Job) -> Fields | None:
            if job.state == STARTED:
                return {"revoked": "now" if terminate else job.revoked or "after"}
            return entering(REVOKED) if job.state in WAITING else None

        return self.change(job_id, decide)

    def search(
        self,
        name: str = "",
        states: Collection[str] = STATES,
        since: float = 0,
        before: float = _FOREVER,
        limit: int = 50,
    ) -> list[Job]:
        """Summaries, the last changed first. If no job has that `name`, a part of one will do."""
        groups = list(self.store.totals())
        if any(group.name == name for group in groups):
            groups = [group for group in groups if group.name == name]
        groups = [g for g in groups if name.lower() in g.name.lower() and g.state in states]
        newest = heapq.nlargest(limit, self.store.newest(groups, since, before, limit))
        return [job for job in self.store.summaries([i for _, i in newest]) if job.state in states]

    def pages(self, states: Collection[str]) -> Iterator[list[Job]]:
        """Summaries of every job in those states, a page at a time."""
        for group in [group for group in self.store.totals() if group.state in states]:
            before = _FOREVER
            while newest := list(self.store.newest([group], 0, before, _PAGE)):
                found = self.store.summaries([job_id for _, job_id in newest])
                yield [job for job in found if job.state in states]
                before = min(newest)[0]

    def disown_dead(self) -> None:
        for running in self.pages([STARTED]):
            self._disown(running)

    def forget_old(self, keep: float, now: float | None = None) -> Iterator[int]:
        """Deletes in small steps, so that the caller can leave room for others."""
        now = time.time() if now is None else now
        for group in self.store.totals():
            # Only its record keeps a revoked job's message from running.
            may_have_message = group.state not in (SUCCESS, FAILURE)
            before = now - keep - (MAX_DELAY if may_have_message else 0)
            while count := self.store.delete(JobGroup(*group), before, _DELETED_AT_ONCE):
                yield count

    def _disown(self, running: list[Job]) -> bool:
        # Asked after the jobs were read, so a worker that has just begun is among them.
        alive = self.store.holders(PROCESSES) if running else set()
        orphans = [job for job in running if str(job.owner).partition(".")[0] not in alive]
        for job in orphans:
            state = REVOKED if job.revoked else FAILURE if job.is_acked else RETRY
            fields = entering(state, due=time.time())
            self.replace(job, fields | {"error": "its worker died, or lost the job store"})
        return bool(orphans)


def entering(state: str, **fields: Any) -> Fields:
    now = time.time()
    return {"state": state, "updated": now, "finished": now if state in ENDED else None, **fields}


def is_just_sent(job: Job) -> bool:
    """Whether its publisher set out so recently that it may still be at work."""
    return 0 <= time.time() - (job.sent or 0) < _PUBLISHER_IS_DEAD_AFTER


def lease_of(process_id: str) -> str:
    """AMQPMGR_ID itself is a secret."""
    return digest(f"lease {process_id}".encode(), 8)
