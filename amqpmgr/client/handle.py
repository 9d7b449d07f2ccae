"""The handle by which a caller follows a job."""

import time
from typing import Generic, TypeVar, cast

from amqpmgr.brokers.rabbitmq.rpc import RemoteError
from amqpmgr.jobs import typed_json
from amqpmgr.jobs.enqueuer import Enqueuer
from amqpmgr.jobs.model import PENDING, REVOKED, STARTED, SUCCESS, WAITING, Job
from amqpmgr.util.errors import Error, ServerError, ServerTimeoutError

R = TypeVar("R")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2


class JobHandle(Generic[R]):
    """One call of a task, known by its `id`."""

    def __init__(self, job_id: str, enqueuer: Enqueuer) -> None:
        self.id = job_id
        self._enqueuer = enqueuer

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    @property
    def state(self) -> str:
        """The state of the job. It is also PENDING if the job has no record, yet or any more."""
        job = self._enqueuer.repository.get(self.id)
        return job.state if job else PENDING

    def get(self, timeout: float | None = None) -> R:
        """Polls for the result. Raises `RemoteError` if the job failed or was revoked.

        Raises `TimeoutError` if it has not ended after `timeout` seconds.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        pause = _FIRST_PAUSE
        while True:
            try:
                job = self._enqueuer.repository.get(self.id)
                if job and not job.is_active:
                    return cast(R, _outcome(job))
                why = f"it is {job.state}" if job else "it has no record"
            except ServerError as error:
                why = str(error)
            if (left := deadline - time.monotonic()) <= 0:
                raise ServerTimeoutError(f"job {self.id} did not end in {timeout:g} s: {why}")
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def revoke(self, terminate: bool = False) -> bool:
        """Cancels the job, so that it is not started or retried.

        Returns False if it has already ended, or is running and `terminate` is false.
        """
        while not (job := self._enqueuer.revoke(self.id, terminate)):
            if self._enqueuer.repository.revoke_unknown(self.id):  # as for a job that Celery sent
                return True
        return job.state in (*WAITING, REVOKED) or (job.state == STARTED and terminate)


def _outcome(job: Job) -> object:
    if job.state != SUCCESS:
        error = RemoteError(f"job {job.id} was revoked" if job.state == REVOKED else job.error)
        error.traceback = job.traceback or ""
        raise error
    if job.result is None and job.error:
        raise Error(f"job {job.id} succeeded, but {job.error}")
    return typed_json.loads(job.result or "null")
