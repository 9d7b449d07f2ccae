"""Looks at, moves and removes the jobs of a beanstalkd tube.

The server shows only the first job of each kind. To see more, jobs are reserved on a connection
of their own, and closing that gives them back unchanged.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import greenstalk

from amqpmgr.admin.stored import Choice, OnJob, shown
from amqpmgr.brokers.beanstalk.connection import BeanstalkConnection
from amqpmgr.config.queue import dead_queue
from amqpmgr.control.protocol import Json
from amqpmgr.jobs.model import alias_of
from amqpmgr.message.serializers import content_type_of_text

_TIMEOUT = 10.0
_NO_MORE = (greenstalk.TimedOutError, greenstalk.DeadlineSoonError)

Client = greenstalk.Client[bytes]
Job = greenstalk.Job[bytes]


class _Jobs:
    def __init__(self, tubes: BeanstalkConnection, name: str) -> None:
        self._tubes = tubes
        self._name = name

    def _reserved(self, tube: str) -> Iterator[tuple[Client, Job]]:
        with BeanstalkConnection(self._tubes.server, _TIMEOUT) as holder:
            holder.watch([tube])
            count = holder.depth(tube).ready
            with holder.talking() as client, suppress(*_NO_MORE):
                for _ in range(count):
                    yield client, client.reserve(0)

    def _shown(self, job: Job, failure: Json, choice: Choice) -> Json:
        content_type = content_type_of_text(job.body)
        return shown(str(job.id), self._name, job.body, content_type, failure, choice.is_by_id)


class ReadyJobs(_Jobs):
    def count(self) -> int:
        return self._tubes.depth(self._name).ready

    def look(self, choice: Choice) -> list[Json]:
        return [self._shown(job, {}, choice) for _, job in self._chosen(choice)]

    def move(self, choice: Choice, to: str, on_job: OnJob | None = None) -> int:
        def move_one(holder: Client, job: Job) -> None:
            stats = holder.stats_job(job)
            with self._tubes.talking(to) as client:
                client.put(job.body, stats["pri"], 0, stats["ttr"])
            holder.delete(job)
            if on_job:  # the copy has a new number, and so gets a record of its own
                on_job(alias_of(str(job.id), self._name, job.body))

        return self._each(choice, move_one)

    def purge(self, choice: Choice, on_job: OnJob | None = None) -> int:
        def delete(holder: Client, job: Job) -> None:
            if on_job:
                on_job(alias_of(str(job.id), self._name, job.body))
            holder.delete(job)

        return self._each(choice, delete)

    def _each(self, choice: Choice, action: Callable[[Client, Job], None]) -> int:
        taken_before = choice.taken
        with self._tubes.talking():
            for holder, job in self._chosen(choice):
                action(holder, job)
        return choice.taken - taken_before

    def _chosen(self, choice: Choice) -> Iterator[tuple[Client, Job]]:
        for holder, job in () if choice.is_met else self._reserved(self._name):
            if choice.takes(str(job.id)):
                yield holder, job
            if choice.is_met:
                return


class BuriedJobs(_Jobs):
    """The worker leaves a note with the id and error of each in `TUBE.dead`."""

    def count(self) -> int:
        return self._tubes.depth(self._name).buried

    def look(self, choice: Choice) -> list[Json]:
        return [self._shown(job, note, choice) for job, note in self._chosen(choice, False)]

    def move(self, choice: Choice, to: str, on_job: OnJob | None = None) -> int:
        """Back to their own tube, which is all that a kick can do."""
        return self._each(choice, lambda client, job: client.kick_job(job))

    def purge(self, choice: Choice, on_job: OnJob | None = None) -> int:
        return self._each(choice, lambda client, job: client.delete(job))

    def _each(self, choice: Choice, action: Callable[[Client, Job], None]) -> int:
        done = 0
        for job, _ in self._chosen(choice, are_leaving=True):
            with self._tubes.talking() as client, suppress(greenstalk.NotFoundError):
                action(client, job)
                done += 1
        return done

    def _chosen(self, choice: Choice, are_leaving: bool) -> Iterator[tuple[Job, Json]]:
        seen: set[int] = set()
        for holder, note_job in self._reserved(dead_queue(self._name)):
            note = _note(note_job.body)
            if "job" not in note:  # somebody else's use of that name
                continue
            job = None if note["job"] in seen else self._buried(note["job"], note.get("burial"))
            is_taken = job and choice.takes(str(job.id))
            if job:
                seen.add(job.id)
            if job and is_taken:
                yield job, note
            if not job or (is_taken and are_leaving):
                holder.delete(note_job)
            if choice.is_met:
                return
        for job in self._without_notes(choice, seen):
            if choice.takes(str(job.id)):
                yield job, {}

    def _without_notes(self, choice: Choice, seen: set[int]) -> Iterator[Job]:
        """Those that another consumer buried: by id, or each as it becomes the first."""
        if choice.is_by_id:
            numbers = (int(text) for text in choice.missing if text.isdecimal() and len(text) < 19)
            yield from filter(None, map(self._buried, numbers))
            return
        for _ in range(self.count()):
            job = None
            with self._tubes.talking(self._name) as client, suppress(greenstalk.NotFoundError):
                job = client.peek_buried()
            if not job or job.id in seen:
                return
            seen.add(job.id)
            yield job

    def _buried(self, number: int, burial: int | None = None) -> Job | None:
        with self._tubes.talking() as client, suppress(greenstalk.NotFoundError):
            stats = client.stats_job(number)
            is_ours = str(stats["tube"]) == self._name and burial in (None, stats["buries"])
            return client.peek(number) if is_ours and stats["state"] == "buried" else None
        return None


def _note(body: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        note: Any = json.loads(body)
        if isinstance(note, dict) and type(note.get("job")) is int and "burial" in note:
            return note
    return {}
