"""Random histories of two jobs that share a unique key, held against a model of their states."""

import random
from contextlib import closing
from dataclasses import dataclass

import pytest

from amqpmgr.jobs.model import ACTIVE, WAITING
from amqpmgr.jobs.repository import PROCESSES, JobRepository, Start, failed, succeeded
from amqpmgr.jobs.stores.sqlite import SqliteStore
from amqpmgr.message.failure import Failure

FAILURE = Failure(ValueError("no"), 1, "node/w:0")


@dataclass
class Model:
    state: str | None = None
    owner: str | None = None
    copy: str | None = None
    is_revoked: bool = False  # while it ran
    is_acked: bool = False


class History:
    """Each public method is one event, which it applies to the repository and to the model."""

    def __init__(self, store, chance):
        self.repository, self.chance = JobRepository(store), chance
        self.jobs = {"a": Model(), "b": Model()}
        self.workers = 0

    def _is_key_free(self, job_id):
        return all(job.state not in ACTIVE for name, job in self.jobs.items() if name != job_id)

    def create(self, job_id):
        is_new = self.jobs[job_id].state is None and self._is_key_free(job_id)
        assert self.repository.create(job_id, {"name": "n", "key": "k", "sent": 1}) == is_new
        if is_new:
            self.jobs[job_id].state = "PENDING"

    def start(self, job_id):
        copy, is_acked = self.chance.choice("xy"), self.chance.random() < 0.3
        job, self.workers = self.jobs[job_id], self.workers + 1
        self.repository.store.acquire_lease(PROCESSES, f"w{self.workers}", 600, 1000)
        start = Start(f"w{self.workers}.0", copy, 1, is_acked, "node", "w:0")
        may_start = job.state in WAITING and job.copy in (None, copy)
        assert self.repository.start(job_id, start) == may_start
        if may_start:
            self.jobs[job_id] = Model("STARTED", start.owner, copy, False, is_acked)

    def finish(self, job_id):
        state = self.chance.choices(["SUCCESS", "RETRY", "FAILURE"], [1, 6, 3])[0]
        if (job := self.jobs[job_id]).state == "STARTED":
            retry_in = 5 if state == "RETRY" else None
            outcome = succeeded(7, 1) if state == "SUCCESS" else failed(FAILURE, retry_in, False, 1)
            job.state = "REVOKED" if state == "RETRY" and job.is_revoked else state
            assert self.repository.finish(job_id, job.owner, outcome, None)["state"] == job.state

    def finish_from_an_attempt_that_lost_the_job(self, job_id):
        self.repository.finish(job_id, "gone.0", succeeded(7, 1), None)

    def kill_worker(self, job_id):
        if (job := self.jobs[job_id]).state == "STARTED":
            self.repository.store.release_all(job.owner.partition(".")[0])
            job.state = "REVOKED" if job.is_revoked else "FAILURE" if job.is_acked else "RETRY"

    def revoke(self, job_id):
        terminate = self.chance.random() < 0.5
        job, before = self.jobs[job_id], self.repository.revoke(job_id, terminate)
        assert (before and before.state) == job.state
        job.is_revoked |= job.state == "STARTED"
        job.state = "REVOKED" if job.state in WAITING else job.state

    def purge(self, job_id):
        self.repository.revoke_removed(job_id, "purged")
        job = self.jobs[job_id]
        job.state = "REVOKED" if job.state in WAITING else job.state

    def retry(self, job_id):
        is_published = self.chance.random() < 0.8
        if self.jobs[job_id].state in ("FAILURE", "REVOKED"):
            resend = self.repository.begin_resend(self.repository.get(job_id), is_retry=True)
            assert bool(resend) == self._is_key_free(job_id)
            if resend and is_published:
                self.jobs[job_id] = Model("PENDING")
            elif resend:
                self.repository.undo_resend(resend)


@pytest.mark.parametrize("seed", range(30))
def test_the_records_follow_the_model(tmp_path, seed):
    chance = random.Random(seed)
    events = [name for name in vars(History) if not name.startswith("_")]
    with closing(SqliteStore(f"{tmp_path}/jobs.sqlite")) as store:
        history = History(store, chance)
        for event in chance.choices([*events, "start", "start"], k=150):
            getattr(history, event)(chance.choice("ab"))
            for job_id, model in history.jobs.items():
                job = history.repository.get(job_id)
                assert (job and job.state) == model.state, event
                assert not job or bool(job.finished) != job.is_active
