"""One attempt's hold on its job's record, and on its places under limits."""

import time
from collections.abc import Callable

from amqpmgr.jobs import typed_json
from amqpmgr.jobs.model import FAILURE, MAX_KEPT_SIZE, RETRY, REVOKED, STATES, SUCCESS
from amqpmgr.jobs.repository import Fields, JobRepository, entering
from amqpmgr.message.failure import Failure
from amqpmgr.util.errors import cause
from amqpmgr.worker.handlers.base import Revoked
from amqpmgr.worker.processor import Attempt


class JobRun:
    def __init__(self, attempt: Attempt, token: str, repository: JobRepository) -> None:
        self.attempt = attempt
        self.token = token
        self.job_id: str | None = None  # set before its record is written, as a reply may be lost
        self.new_record: Callable[[], Fields] | None = None  # in case the store loses the first
        self.slots: dict[str, int] = {}  # the leases that it has asked for, each with its limit
        self.renewed_at = 0.0
        self.began: float | None = None
        self.is_running = False
        self._repository = repository
        self._outcome: Fields | None = None
        self._is_recorded = False

    def succeed(self, result: object) -> str:
        self._end(SUCCESS, _result_fields(result) if self.job_id else {})
        return SUCCESS

    def fail(self, failure: Failure, delay: float | None) -> str:
        """Returns the state that the job is then in."""
        state = REVOKED if isinstance(failure.error, Revoked) else FAILURE
        fields: Fields = {"error": failure.summary, "traceback": failure.traceback}
        fields["attempts"] = failure.attempt
        if delay is not None and state != REVOKED:
            state, fields["due"] = RETRY, time.time() + delay
        return self._end(state, fields)

    def clear_up(self) -> None:
        """Writes what is still unwritten, and frees its places. It can be called again."""
        if self.job_id and not self._is_recorded:
            self._write(self._outcome or entering(RETRY, due=time.time()))
        while self.slots:
            self._repository.store.release(next(iter(self.slots)), self.token)
            del self.slots[next(iter(self.slots))]

    def _end(self, state: str, fields: Fields) -> str:
        seconds = self.began and round(time.monotonic() - self.began, 6)
        self._outcome = self._outcome or entering(state, seconds=seconds, **fields)
        if self.job_id and not self._is_recorded:
            self._write(self._outcome)
        return str(self._outcome["state"])

    def _write(self, outcome: Fields) -> None:
        store, job_id, ours = self._repository.store, str(self.job_id), {"owner": [self.token]}
        unrevoked = {"revoked": [None], "state": set(STATES) - {REVOKED}}
        if not store.put(job_id, outcome, ours | (unrevoked if outcome["state"] == RETRY else {})):
            if store.put(job_id, revoked := outcome | entering(REVOKED), ours):
                outcome = revoked
            elif self._outcome and self.new_record:  # the store may have lost its data meanwhile
                store.put(job_id, self.new_record() | outcome, {"state": [None]})
        self._outcome, self._is_recorded = outcome, True


def _result_fields(result: object) -> Fields:
    fields: Fields = {"result": None, "error": None, "traceback": None}
    try:
        text = typed_json.dumps(result)
    except (TypeError, ValueError, RecursionError) as error:
        return fields | {"error": f"its result cannot be kept: {cause(error)}"}
    if len(text) > MAX_KEPT_SIZE:
        return fields | {"error": f"its result is over {MAX_KEPT_SIZE >> 20} MiB, so was not kept"}
    return fields | {"result": text}
