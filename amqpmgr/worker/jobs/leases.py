"""Keeps this process's leases alive, and ends a job before its place can go to another."""

import faulthandler
import itertools
import threading
import time
from contextlib import suppress

from amqpmgr.jobs.model import RETRY
from amqpmgr.jobs.repository import PROCESSES, JobRepository
from amqpmgr.util.errors import ServerError
from amqpmgr.worker.handlers.base import LeaseLost, Revoked
from amqpmgr.worker.jobs.run import JobRun
from amqpmgr.worker.processor import Attempt
from amqpmgr.worker.threads import start_thread

# As shares of the lease, from its last renewal.
_RENEW, _INTERRUPT, _EXIT = 0.15, 0.6, 0.9
_INTERVAL = 0.4
_UNLIMITED = 10**9


class Leases:
    def __init__(self, repository: JobRepository, name: str, seconds: float) -> None:
        self._repository = repository
        self._name = name
        self._seconds = seconds
        self._numbers = itertools.count()
        self._runs: set[JobRun] = set()
        self._untidy: list[JobRun] = []  # closed while the store was away
        self._alive_at = float("-inf")
        self._lock = threading.Lock()  # so that no renewal follows a release
        self._exit_timer_lock = threading.Lock()
        start_thread(self._keep)

    def open(self, attempt: Attempt) -> JobRun:
        run = JobRun(attempt, f"{self._name}.{next(self._numbers)}", self._repository)
        self._runs.add(run)
        return run

    def show_life(self) -> None:
        if (now := time.monotonic()) - self._alive_at > self._seconds * _RENEW:
            self._repository.store.hold(PROCESSES, self._name, self._seconds, _UNLIMITED)
            self._alive_at = now

    def take_slot(self, run: JobRun, name: str, limit: int) -> int:
        """Returns how many are then taken, or 0 if there is none."""
        with self._lock:
            now, was_first = time.monotonic(), run.slots.keys() <= {name}
            run.slots[name] = limit
            if not (taken := self._repository.store.hold(name, run.token, self._seconds, limit)):
                del run.slots[name]
            elif was_first:
                run.renewed_at = now
        return taken

    def begin(self, run: JobRun) -> None:
        run.began, run.is_running = time.monotonic(), True
        if run.slots:
            self._set_exit_timer()

    def end(self, run: JobRun) -> None:
        """Its handler has returned."""
        run.is_running = False
        if run.slots:
            self._set_exit_timer()

    def close(self, run: JobRun) -> None:
        self._runs.discard(run)
        try:
            if run.slots:
                with self._lock:
                    run.clear_up()
            else:
                run.clear_up()
        except ServerError:
            self._untidy.append(run)

    def _keep(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with suppress(ServerError):
                for run in list(self._runs):
                    self._renew(run)
                while self._untidy:
                    self._untidy[0].clear_up()
                    del self._untidy[0]
                if self._runs:
                    self.show_life()
                    self._follow_records()

    def _renew(self, run: JobRun) -> None:
        with self._lock:
            now, store = time.monotonic(), self._repository.store
            if not run.slots or now - run.renewed_at < self._seconds * _RENEW:
                return
            if run not in self._runs:
                return
            slots = run.slots.items()
            if all(store.hold(name, run.token, self._seconds, limit) for name, limit in slots):
                run.renewed_at = now
            elif run.is_running:
                run.attempt.end_with(LeaseLost())
        self._set_exit_timer()

    def _follow_records(self) -> None:
        running = {t.job_id: t for t in list(self._runs) if t.job_id and t.is_running}
        for job in self._repository.store.summaries(list(running)):
            run = running[job.id]
            if job.revoked == "now":
                run.attempt.end_with(Revoked())
            elif job.state == RETRY and job.owner == run.token and run.is_running:
                self._repository.reclaim(job)

    def _set_exit_timer(self) -> None:
        """faulthandler's timer is the one that fires even while C code keeps the GIL."""
        with self._exit_timer_lock:
            limited = [t for t in list(self._runs) if t.is_running and t.slots]
            for run in limited:
                run.attempt.lease_ends = run.renewed_at + self._seconds * _INTERRUPT
            if not limited:
                faulthandler.cancel_dump_traceback_later()
                return
            exit_at = min(run.renewed_at for run in limited) + self._seconds * _EXIT
            faulthandler.dump_traceback_later(
                max(exit_at - time.monotonic(), 0.001), file=2, exit=True
            )
