"""The commands on job records."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from amqpmgr.admin.stored import MOST_LISTED
from amqpmgr.control.arguments import Arguments
from amqpmgr.control.protocol import Json
from amqpmgr.errors import Error, ServerError, UsageError
from amqpmgr.jobs.client import Client
from amqpmgr.jobs.job import REVOKED, STARTED, STATES, SUCCESS, WAITING, Job
from amqpmgr.jobs.ledger import Ledger, entering

_SAMPLE = 50
_USUALLY_LISTED = 50
_NOT_IN_A_LIST = ("result", "traceback")
_PAGE = 500


class Jobs:
    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def ledger(self) -> Ledger:
        return self._client._ledger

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
        jobs = [self._find(job_id) for job_id in dict.fromkeys(ids)]
        if action == "revoke":
            return {"done": "\n".join(self._revoke(j, arguments.flag("terminate")) for j in jobs)}
        for job in jobs:
            self._client._submitter.retry(job)
        return {"count": len(jobs), "done": f"published {', '.join(j.id for j in jobs)} again"}

    def states(self, ids: Sequence[str]) -> dict[str | None, str]:
        return {job.id: job.state for job in self.ledger.store.get(ids)}

    def are_waiting_in(self, queue: str) -> bool:
        """Going by the newest of each name. A store that is away must not keep a queue full."""
        destinations = self._client._destinations
        if not destinations.store or not destinations.store.exists():
            return False
        store, wanted = self.ledger.store, destinations.find(queue) or queue
        with suppress(ServerError):
            groups = [group for group in store.totals() if group.state in WAITING]
            ids = [job_id for _, job_id in store.newest(groups, 0, time.time(), _SAMPLE)]
            queues = {str(job.queue) for job in store.get(ids)}
            return any((destinations.find(name) or name) == wanted for name in queues)
        return False

    def note_purged(self, id_or_alias: str) -> None:
        purged = entering(REVOKED, error="its message was purged")
        store = self.ledger.store
        store.put(store.find(id_or_alias) or id_or_alias, purged, {"state": WAITING})

    def _list(self, arguments: Arguments, given: Json) -> Json:
        limit, state = arguments.number("limit", 0), str(given.get("state", "")).upper()
        if (limit := _USUALLY_LISTED if limit is None else limit) > MOST_LISTED:
            raise UsageError(f"limit may be {MOST_LISTED} at most")
        if state and state not in STATES:
            raise UsageError(f"state must be one of {', '.join(STATES)}")
        times = {name: arguments.time(name) for name in ("since", "before") if name in given}
        self.ledger.disown_dead()
        name = arguments.word("name") if "name" in given else ""
        jobs = self.ledger.search(name, [state] if state else STATES, limit=limit, **times)
        shown = (job.shown().items() for job in jobs)
        return {"jobs": [{k: v for k, v in job if k not in _NOT_IN_A_LIST} for job in shown]}

    def _stats(self) -> Json:
        self.ledger.disown_dead()
        tasks: dict[str, Json] = defaultdict(lambda: dict.fromkeys(STATES, 0) | {"seconds": None})
        for (name, state), total in sorted(self.ledger.store.totals().items()):
            tasks[name][state] = total.jobs
            if state == SUCCESS:
                tasks[name]["seconds"] = round(max(total.seconds, 0) / total.jobs, 6)
        return {"tasks": [{"name": name, **figures} for name, figures in tasks.items()]}

    def _find(self, job_id: str) -> Job:
        if not job_id.isprintable() or not (job := self.ledger.get(job_id)):
            raise Error(f"there is no job {job_id[:100]!r}")
        return job

    def _revoke(self, job: Job, terminate: bool) -> str:
        job = self._client._revoke(job.id, terminate) or job
        if job.state == STARTED:
            if terminate:
                return f"job {job.id} is being terminated"
            return f"job {job.id} is running; it will not be retried, and only terminate ends it"
        if job.state not in (*WAITING, REVOKED):
            raise Error(f"job {job.id} has already ended in {job.state}")
        return f"revoked job {job.id}"

    def _retry_lost(self) -> Json:
        """Only a tube can say of one job that it does not have it."""
        client, count, before = self._client, 0, time.time()
        while jobs := self.ledger.search(states=WAITING, before=before, limit=_PAGE):
            for job in jobs:
                is_for_tube = job.parcel and client._destinations.is_tube(str(job.queue))
                if is_for_tube and not client._post.is_in_tube(job):
                    client._submitter.retry(job)
                    count += 1
            before = jobs[-1].updated
        return {"count": count, "done": f"put {count} lost jobs again"}
