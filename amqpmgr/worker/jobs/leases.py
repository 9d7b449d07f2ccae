"""Keeps this process's leases alive, and ends a job before its place can go to another."""

import faulthandler
import itertools
import threading
import time
from contextlib import suppress

from amqpmgr.jobs.model import RETRY, STARTED
from amqpmgr.jobs.repository import PROCESSES, JobRepository, entering
from amqpmgr.util.errors import ServerError
from amqpmgr.worker.attempts import Attempt
from amqpmgr.worker.handler import LeaseLost, Revoked
from amqpmgr.worker.jobs.ticket import Ticket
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
        self._tickets: set[Ticket] = set()
        self._untidy: list[Ticket] = []  # closed while the store was away
        self._alive_at = float("-inf")
        self._lock = threading.Lock()  # so that no renewal follows a release
        self._fuse_lock = threading.Lock()
        start_thread(self._keep)

    def open(self, attempt: Attempt) -> Ticket:
        ticket = Ticket(attempt, f"{self._name}.{next(self._numbers)}", self._repository)
        self._tickets.add(ticket)
        return ticket

    def show_life(self) -> None:
        if (now := time.monotonic()) - self._alive_at > self._seconds * _RENEW:
            self._repository.store.hold(PROCESSES, self._name, self._seconds, _UNLIMITED)
            self._alive_at = now

    def take_slot(self, ticket: Ticket, name: str, limit: int) -> int:
        """Returns how many are then taken, or 0 if there is none."""
        with self._lock:
            now, was_first = time.monotonic(), ticket.places.keys() <= {name}
            ticket.places[name] = limit
            if not (taken := self._repository.store.hold(name, ticket.token, self._seconds, limit)):
                del ticket.places[name]
            elif was_first:
                ticket.renewed_at = now
        return taken

    def begin(self, ticket: Ticket) -> None:
        ticket.began, ticket.is_running = time.monotonic(), True
        if ticket.places:
            self._set_fuse()

    def end(self, ticket: Ticket) -> None:
        """Its handler has returned."""
        ticket.is_running = False
        if ticket.places:
            self._set_fuse()

    def close(self, ticket: Ticket) -> None:
        self._tickets.discard(ticket)
        try:
            if ticket.places:
                with self._lock:
                    ticket.clear_up()
            else:
                ticket.clear_up()
        except ServerError:
            self._untidy.append(ticket)

    def _keep(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with suppress(ServerError):
                for ticket in list(self._tickets):
                    self._renew(ticket)
                while self._untidy:
                    self._untidy[0].clear_up()
                    del self._untidy[0]
                if self._tickets:
                    self.show_life()
                    self._follow_records()

    def _renew(self, ticket: Ticket) -> None:
        with self._lock:
            now, store = time.monotonic(), self._repository.store
            if not ticket.places or now - ticket.renewed_at < self._seconds * _RENEW:
                return
            if ticket not in self._tickets:
                return
            places = ticket.places.items()
            if all(store.hold(name, ticket.token, self._seconds, limit) for name, limit in places):
                ticket.renewed_at = now
            elif ticket.is_running:
                ticket.attempt.end_with(LeaseLost())
        self._set_fuse()

    def _follow_records(self) -> None:
        running = {t.job_id: t for t in list(self._tickets) if t.job_id and t.is_running}
        for job in self._repository.store.summaries(list(running)):
            ticket = running[job.id]
            if job.revoked == "now":
                ticket.attempt.end_with(Revoked())
            elif job.state == RETRY and job.owner == ticket.token and ticket.is_running:
                self._repository.replace(
                    job, entering(STARTED, error=None)
                )  # we were taken for dead

    def _set_fuse(self) -> None:
        """faulthandler's timer is the one that fires even while C code keeps the GIL."""
        with self._fuse_lock:
            limited = [t for t in list(self._tickets) if t.is_running and t.places]
            for ticket in limited:
                ticket.attempt.lease_ends = ticket.renewed_at + self._seconds * _INTERRUPT
            if not limited:
                faulthandler.cancel_dump_traceback_later()
                return
            exit_at = min(ticket.renewed_at for ticket in limited) + self._seconds * _EXIT
            faulthandler.dump_traceback_later(
                max(exit_at - time.monotonic(), 0.001), file=2, exit=True
            )
