"""Renews this process's leases, and ends a job before its slot can go to another worker."""

import faulthandler
import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from amqpmgr.jobs.model import RETRY, REVOKED
from amqpmgr.jobs.repository import (
    PROCESSES,
    Fields,
    JobRepository,
    Success,
    failed,
    given_back,
    succeeded,
)
from amqpmgr.message.failure import Failure, LeaseLost, Revoked
from amqpmgr.util.errors import ServerError
from amqpmgr.worker.pipeline import Attempt
from amqpmgr.worker.runtime import start_thread

# Fractions of the lease, counted from its last renewal.
_RENEW_AT, _INTERRUPT_AT, _EXIT_AT = 0.15, 0.6, 0.9
_INTERVAL = 0.4
_UNLIMITED = 10**9


class JobRun:
    """One attempt at a job: the record that it must finish, and the slots that it holds."""

    def __init__(self, attempt: Attempt, token: str, repository: JobRepository) -> None:
        self.attempt = attempt
        self.token = token
        self.job_id: str | None = None  # set first, as the store's answer may be lost
        self.fallback_fields: Callable[[], Fields] | None = None  # if the record is lost
        self.slots: dict[str, int] = {}  # the leases that it has asked for, each with its limit
        self.renewed_at = 0.0
        self.began: float | None = None
        self.is_admitted = False  # its job was started in the write that ended the last one
        self.is_running = False
        # Writes a success together with the next job's start, and returns whether it has.
        self.write_with_next: Callable[[Attempt, Success], bool] | None = None
        self._repository = repository
        self._outcome: Fields | None = None  # kept, so that a repeated write stores the same
        self._is_recorded = False

    def record_success(self, result: object) -> None:
        if not self._outcome:
            self._outcome = succeeded(result if self.job_id else None, self._seconds())
            if self.write_with_next and self.job_id:
                success = Success(self.job_id, self.token, self._outcome)
                self._is_recorded = self.write_with_next(self.attempt, success)
        self._write()

    def record_failure(self, failure: Failure, delay: float | None) -> bool:
        if self._outcome and self._outcome["state"] == RETRY and delay is None:
            self._outcome, self._is_recorded = None, False  # the retry could not be published
        if not self._outcome:
            is_revoked = isinstance(failure.error, Revoked)
            self._outcome = failed(failure, delay, is_revoked, self._seconds())
        self._write()
        return bool(self._outcome["state"] == REVOKED)

    def release(self) -> None:
        """Writes what is still unwritten, and frees the slots. It can be called again."""
        self._write()
        for name in list(self.slots):
            self._repository.store.release(name, self.token)
            del self.slots[name]

    def _seconds(self) -> float | None:
        return self.began and round((time.monotonic() - self.began) * 1e6) / 1e6

    def _write(self) -> None:
        if self.job_id and not self._is_recorded:
            outcome = self._outcome or given_back()
            record = self.fallback_fields if self._outcome else None
            self._outcome = self._repository.finish(self.job_id, self.token, outcome, record)
            self._is_recorded = True


class LeaseManager:
    def __init__(self, repository: JobRepository, name: str, seconds: float) -> None:
        self._repository = repository
        self._name = name
        self._seconds = seconds
        self._numbers = itertools.count()
        self._runs: dict[Attempt, JobRun] = {}
        self._unreleased: list[JobRun] = []  # closed while the store was away
        self._process_renewed_at = float("-inf")
        self._lock = threading.Lock()  # so that no renewal follows a release
        self._exit_timer_lock = threading.Lock()
        start_thread(self._maintain)

    def open(self, attempt: Attempt) -> JobRun:
        """Returns the attempt's run, which stays the same until `close`."""
        if attempt not in self._runs:
            token = f"{self._name}.{next(self._numbers)}"
            self._runs[attempt] = JobRun(attempt, token, self._repository)
        return self._runs[attempt]

    def renew_process_lease(self) -> None:
        if (now := time.monotonic()) - self._process_renewed_at > self._seconds * _RENEW_AT:
            self._repository.store.acquire_lease(PROCESSES, self._name, self._seconds, _UNLIMITED)
            self._process_renewed_at = now

    def take_slot(self, run: JobRun, name: str, limit: int) -> int:
        """Returns how many slots are then taken, or 0 if none was free."""
        with self._lock:
            now, was_first = time.monotonic(), run.slots.keys() <= {name}
            run.slots[name] = limit
            if not (
                taken := self._repository.store.acquire_lease(name, run.token, self._seconds, limit)
            ):
                del run.slots[name]
            elif was_first:
                run.renewed_at = now
        return taken

    def begin(self, run: JobRun) -> None:
        run.began, run.is_running = time.monotonic(), True
        if run.slots:
            self._set_exit_timer()

    def end(self, run: JobRun) -> None:
        """Stops the exit timer for a run whose handler has ended."""
        run.is_running = False
        if run.slots:
            self._set_exit_timer()

    def close(self, run: JobRun) -> None:
        del self._runs[run.attempt]
        # These refer back to the attempt, which only the garbage collector could then free.
        run.attempt.recorder = run.attempt.on_return = run.attempt.on_done = None
        try:
            if run.slots:
                with self._lock:
                    run.release()
            else:
                run.release()
        except ServerError:
            self._unreleased.append(run)

    def _maintain(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with suppress(ServerError):
                for run in list(self._runs.values()):
                    self._renew(run)
                while self._unreleased:
                    self._unreleased[0].release()
                    del self._unreleased[0]
                if self._runs:
                    self.renew_process_lease()
                    self._check_records()

    def _renew(self, run: JobRun) -> None:
        with self._lock:
            now, store = time.monotonic(), self._repository.store
            is_due = now - run.renewed_at >= self._seconds * _RENEW_AT
            if not run.slots or not is_due or run.attempt not in self._runs:
                return
            slots = run.slots.items()
            if all(
                store.acquire_lease(name, run.token, self._seconds, limit) for name, limit in slots
            ):
                run.renewed_at = now
            elif run.is_running:
                run.attempt.request_interruption(LeaseLost())
        self._set_exit_timer()

    def _check_records(self) -> None:
        """Interrupts terminated jobs, and reclaims those that were wrongly taken for orphans."""
        running = {
            run.job_id: run for run in list(self._runs.values()) if run.job_id and run.is_running
        }
        for job in self._repository.store.summaries(list(running)):
            run = running[job.id]
            if job.revoked == "now":
                run.attempt.request_interruption(Revoked())
            elif job.state == RETRY and job.owner == run.token and run.is_running:
                self._repository.reclaim(job)

    def _set_exit_timer(self) -> None:
        """Ends the process before a slot expires. faulthandler's timer does not need the GIL."""
        with self._exit_timer_lock:
            limited = [run for run in list(self._runs.values()) if run.is_running and run.slots]
            for run in limited:
                run.attempt.lease_deadline = run.renewed_at + self._seconds * _INTERRUPT_AT
            if not limited:
                faulthandler.cancel_dump_traceback_later()
                return
            exit_at = min(run.renewed_at for run in limited) + self._seconds * _EXIT_AT
            faulthandler.dump_traceback_later(
                max(exit_at - time.monotonic(), 0.001), file=2, exit=True
            )
