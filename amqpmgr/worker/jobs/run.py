"""One attempt at a job: the record that it must finish, and the slots that it holds."""

import time
from collections.abc import Callable

from amqpmgr.jobs.model import SUCCESS
from amqpmgr.jobs.repository import Fields, JobRepository, failed, given_back, succeeded
from amqpmgr.message.failure import Failure
from amqpmgr.worker.handlers.base import Revoked
from amqpmgr.worker.processor import Attempt


class JobRun:
    def __init__(self, attempt: Attempt, token: str, repository: JobRepository) -> None:
        self.attempt = attempt
        self.token = token
        self.job_id: str | None = None  # set before its record is written, as a reply may be lost
        self.record: Callable[[], Fields] | None = None  # in case the store loses the first one
        self.slots: dict[str, int] = {}  # the leases that it has asked for, each with its limit
        self.renewed_at = 0.0
        self.began: float | None = None
        self.is_running = False
        self._repository = repository
        self._outcome: Fields | None = None  # kept, so that a repeated write stores the same
        self._is_recorded = False

    def succeed(self, result: object) -> str:
        if not self._outcome:
            self._outcome = succeeded(result if self.job_id else None, self._seconds())
        self._write()
        return SUCCESS

    def fail(self, failure: Failure, delay: float | None) -> str:
        """Returns the state that the job is then in."""
        if not self._outcome:
            is_revoked = isinstance(failure.error, Revoked)
            self._outcome = failed(failure, delay, is_revoked, self._seconds())
        self._write()
        return str(self._outcome["state"])

    def clear_up(self) -> None:
        """Writes what is still unwritten, and frees the slots. It can be called again."""
        self._write()
        for name in list(self.slots):
            self._repository.store.release(name, self.token)
            del self.slots[name]

    def _seconds(self) -> float | None:
        return self.began and round(time.monotonic() - self.began, 6)

    def _write(self) -> None:
        if self.job_id and not self._is_recorded:
            outcome, record = (
                (self._outcome, self.record) if self._outcome else (given_back(), None)
            )
            self._outcome = self._repository.finish(self.job_id, self.token, outcome, record)
            self._is_recorded = True
