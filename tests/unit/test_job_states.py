"""Random histories of two jobs that share a unique key, held against a model of their states."""

import tempfile
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from amqpmgr.jobs.model import ACTIVE, WAITING
from amqpmgr.jobs.repository import PROCESSES, JobRepository, Start, failed, succeeded
from amqpmgr.jobs.stores.sqlite import SqliteStore
from amqpmgr.message.failure import Failure

JOBS = st.sampled_from(["a", "b"])
FAILURE = Failure(ValueError("no"), 1, "node/w:0")


@dataclass
class Model:
    state: str | None = None
    owner: str | None = None
    copy: str | None = None
    is_revoked: bool = False  # while it ran
    is_acked: bool = False


class JobStates(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.repository = JobRepository(SqliteStore(f"{self.folder.name}/jobs.sqlite"))
        self.jobs = {"a": Model(), "b": Model()}
        self.workers = 0

    def teardown(self):
        self.repository.store.close()
        self.folder.cleanup()

    def is_key_free(self, job_id):
        return all(job.state not in ACTIVE for name, job in self.jobs.items() if name != job_id)

    @rule(job_id=JOBS)
    def create(self, job_id):
        is_new = self.jobs[job_id].state is None and self.is_key_free(job_id)
        assert self.repository.create(job_id, {"name": "n", "key": "k", "sent": 1}) == is_new
        if is_new:
            self.jobs[job_id].state = "PENDING"

    @rule(job_id=JOBS, copy=st.sampled_from("xy"), is_acked=st.booleans())
    def start(self, job_id, copy, is_acked):
        job, self.workers = self.jobs[job_id], self.workers + 1
        self.repository.store.hold(PROCESSES, f"w{self.workers}", 600, 1000)
        start = Start(f"w{self.workers}.0", copy, 1, is_acked, "node", "w:0")
        may_start = job.state in WAITING and job.copy in (None, copy)
        assert self.repository.start(job_id, start) == may_start
        if may_start:
            self.jobs[job_id] = Model("STARTED", start.owner, copy, False, is_acked)

    @rule(job_id=JOBS, state=st.sampled_from(["SUCCESS", "RETRY", "FAILURE"]))
    def finish(self, job_id, state):
        if (job := self.jobs[job_id]).state == "STARTED":
            retry_in = 5 if state == "RETRY" else None
            outcome = succeeded(7, 1) if state == "SUCCESS" else failed(FAILURE, retry_in, False, 1)
            job.state = "REVOKED" if state == "RETRY" and job.is_revoked else state
            assert self.repository.finish(job_id, job.owner, outcome, None)["state"] == job.state

    @rule(job_id=JOBS)
    def finish_from_an_attempt_that_lost_the_job(self, job_id):
        self.repository.finish(job_id, "gone.0", succeeded(7, 1), None)

    @rule(job_id=JOBS)
    def kill_worker(self, job_id):
        if (job := self.jobs[job_id]).state == "STARTED":
            self.repository.store.release_all(job.owner.partition(".")[0])
            job.state = "REVOKED" if job.is_revoked else "FAILURE" if job.is_acked else "RETRY"

    @rule(job_id=JOBS, terminate=st.booleans())
    def revoke(self, job_id, terminate):
        job, before = self.jobs[job_id], self.repository.revoke(job_id, terminate)
        assert (before and before.state) == job.state
        job.is_revoked |= job.state == "STARTED"
        job.state = "REVOKED" if job.state in WAITING else job.state

    @rule(job_id=JOBS)
    def purge(self, job_id):
        self.repository.revoke_removed(job_id, "purged")
        job = self.jobs[job_id]
        job.state = "REVOKED" if job.state in WAITING else job.state

    @rule(job_id=JOBS, is_published=st.booleans())
    def retry(self, job_id, is_published):
        if self.jobs[job_id].state in ("FAILURE", "REVOKED"):
            resend = self.repository.begin_resend(self.repository.get(job_id), is_retry=True)
            assert bool(resend) == self.is_key_free(job_id)
            if resend and is_published:
                self.jobs[job_id] = Model("PENDING")
            elif resend:
                self.repository.undo_resend(resend)

    @invariant()
    def the_records_agree(self):
        for job_id, model in self.jobs.items():
            job = self.repository.get(job_id)
            assert (job and job.state) == model.state
            assert not job or bool(job.finished) != job.is_active


TestJobStates = JobStates.TestCase
TestJobStates.settings = settings(max_examples=100, stateful_step_count=30)
