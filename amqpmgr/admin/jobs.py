"""The commands on job records."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from amqpmgr.admin.messages import MOST_LISTED
from amqpmgr.control.arguments import Arguments
from amqpmgr.control.protocol import Json
from amqpmgr.jobs.enqueuer import Enqueuer
from amqpmgr.jobs.model import FAILURE, REVOKED, STARTED, STATES, SUCCESS, WAITING, Job
from amqpmgr.jobs.repository import JobRepository
from amqpmgr.util.errors import Error, ServerError, UsageError

_USUALLY_LISTED = 50
_NOT_IN_A_LIST = ("result", "traceback")


class JobCommands:
    def __init__(self, enqueuer: Enqueuer) -> None:
        self._enqueuer = enqueuer

    @property
    def repository(self) -> JobRepository:
        return self._enqueuer.repository

    def run(self, action: str, arguments: Arguments, given: Json) -> Json:
        if action == "list":
            return self._list(arguments, given)
        if action == "stats":
            return self._stats()
        if action == "show":
            job = self._find(arguments.word("id"))
            return {
                "job": job.shown()
                | {"result": json.loads(job.result or "null", parse_constant=str)}
            }
        if action == "retry" and arguments.flag("lost"):
            return self._retry_lost()
        if not (ids := arguments.names("ids")):
            raise UsageError(f'jobs {action} needs ids, such as "ids": ["…"]')
        ids = [self._find(job_id).id for job_id in dict.fromkeys(ids)]  # a wrong id changes nothing
        if action == "revoke":
            terminate = arguments.flag("terminate")
            return {"done": "\n".join(self._revoke(self._find(i), terminate) for i in ids)}
        return self._retry(ids)

    def states(self, ids: Sequence[str]) -> dict[str | None, str]:
        return {job.id: job.state for job in self.repository.store.summaries(ids)}

    def unused_id(self, job_id: str) -> str:
        """That id, or another like it if a job that has ended has that one."""
        store = self._enqueuer.producer.destinations.store
        with suppress(ServerError):  # a job can be published while the store is away
            if store and store.exists() and self.states([job_id]).get(job_id) in (SUCCESS, FAILURE):
                return f"{job_id}-again"
        return job_id

    def are_waiting_in(self, queue: str) -> bool:
        """A store that is away must not keep a queue full."""
        destinations = self._enqueuer.producer.destinations
        if not destinations.store or not destinations.store.exists():
            return False
        wanted = destinations.find(queue) or queue
        with suppress(ServerError):
            queues = (str(job.queue) for page in self.repository.pages(WAITING) for job in page)
            return any((destinations.find(name) or name) == wanted for name in queues)
        return False

    def note_gone(self, how: str, id_or_alias: str) -> None:
        self.repository.revoke_removed(id_or_alias, how)

    def _list(self, arguments: Arguments, given: Json) -> Json:
        limit, state = arguments.number("limit", 0), str(given.get("state", "")).upper()
        if (limit := _USUALLY_LISTED if limit is None else limit) > MOST_LISTED:
            raise UsageError(f"limit may be {MOST_LISTED} at most")
        if state and state not in STATES:
            raise UsageError(f"state must be one of {', '.join(STATES)}")
        times = {name: arguments.time(name) for name in ("since", "before") if name in given}
        self.repository.release_orphans()
        name = arguments.word("name") if "name" in given else ""
        jobs = self.repository.search(name, [state] if state else STATES, limit=limit, **times)
        shown = (job.shown().items() for job in jobs)
        return {"jobs": [{k: v for k, v in job if k not in _NOT_IN_A_LIST} for job in shown]}

    def _stats(self) -> Json:
        self.repository.release_orphans()
        tasks: dict[str, Json] = defaultdict(lambda: dict.fromkeys(STATES, 0) | {"seconds": None})
        for (name, state), total in sorted(self.repository.store.totals().items()):
            tasks[name][state] = total.jobs
            if state == SUCCESS:
                tasks[name]["seconds"] = round(max(total.seconds, 0) / total.jobs, 6)
        return {"tasks": [{"name": name, **figures} for name, figures in tasks.items()]}

    def _find(self, job_id: str) -> Job:
        if not job_id.isprintable() or not (job := self.repository.get(job_id)):
            raise Error(f"there is no job {job_id[:100]!r}")
        return job

    def _revoke(self, job: Job, terminate: bool) -> str:
        job = self._enqueuer.revoke(job.id, terminate) or job
        if job.state == STARTED:
            if terminate:
                return f"job {job.id} is being terminated"
            return f"job {job.id} is running; it will not be retried, and only terminate ends it"
        if job.state not in (*WAITING, REVOKED):
            raise Error(f"job {job.id} has already ended in {job.state}")
        return f"revoked job {job.id}"

    def _retry(self, ids: list[str]) -> Json:
        for count, job_id in enumerate(ids):
            try:
                self._enqueuer.retry(self._find(job_id))
            except Error as error:
                if count:
                    raise Error(
                        f"published {', '.join(ids[:count])} again, then: {error}"
                    ) from None
                raise
        return {"count": len(ids), "done": f"published {', '.join(ids)} again"}

    def _retry_lost(self) -> Json:
        count = 0
        try:
            for _ in self._enqueuer.retry_lost():
                count += 1
        except Error as error:
            if count:
                raise Error(f"put {count} lost jobs again, then: {error}") from None
            raise
        return {"count": count, "done": f"put {count} lost jobs again"}
