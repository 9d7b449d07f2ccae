"""Says in words why something is not being consumed."""

import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

Json = dict[str, Any]

_STUCK_AFTER = 15.0
_MAX_GAP = 5.0  # between two looks; after a longer one, nothing is known of the time between
_MOST_OF_A_KIND = 4


class Trouble(NamedTuple):
    summary: str
    output: str = ""
    program: str | None = None
    is_failure: bool = True  # otherwise it may well be meant
    remedy: str | None = None  # the command that its button gives
    dead_queue: str | None = None  # whose dead letters it is about


class Troubles:
    def __init__(self) -> None:
        self._backlogs: dict[str, tuple[int, float]] = {}  # each with when it last went down
        self._looked_at = 0.0

    def find(self, status: Json) -> list[Trouble]:
        stopped = list(_stopped(status))
        if len(stopped) > _MOST_OF_A_KIND:
            summary = f"{len(stopped)} programs are stopped, so their queues are not consumed"
            stopped = [Trouble(summary, is_failure=False, remedy="start")]
        warnings = map(_warning, status["warnings"])
        return [*_failures(status), *stopped, *self._stuck(status), *warnings]

    def _stuck(self, status: Json) -> Iterator[Trouble]:
        now = time.monotonic()
        last = self._backlogs if now - self._looked_at < _MAX_GAP else {}
        self._backlogs, self._looked_at = {}, now
        for program in status["programs"]:
            if (ready := program["ready"]) and program["running"]:
                name = program["name"]
                before, since = last.get(name, (ready, now))
                self._backlogs[name] = ready, now if ready < before else since
                if now - self._backlogs[name][1] > _STUCK_AFTER:
                    summary = f"{name}: {ready:,} waiting, and the backlog is not going down"
                    yield Trouble(summary, program=name, is_failure=False)


def shortened(troubles: list[Trouble]) -> list[Trouble]:
    """So that a bad day does not push every control off the screen."""
    most = _MOST_OF_A_KIND * 2
    if len(troubles) <= most:
        return troubles
    rest = troubles[most - 1 :]
    summaries = "\n".join(trouble.summary for trouble in rest)
    is_failure = any(trouble.is_failure for trouble in rest)
    return [*troubles[: most - 1], Trouble(f"{len(rest)} more", summaries, None, is_failure)]


def _failures(status: Json) -> Iterator[Trouble]:
    names = {program["name"] for program in status["programs"]}
    for problem in status["problems"]:
        summary, *details = problem.split("\n")
        output = "\n".join(line[4:] for line in details if line.startswith("  | "))
        if (about := re.match(r"(\S+): \d+ of ", summary)) and about[1] in names:
            yield Trouble(summary, output, about[1], remedy="restart")
        else:
            yield Trouble(summary, output)


def _warning(warning: str) -> Trouble:
    summary, _, advice = warning.partition("\n")
    if about := re.fullmatch(r"(.+) has [\d,]+ dead letters?", summary):
        return Trouble(summary, is_failure=False, dead_queue=about[1])
    return Trouble(summary, advice.strip(), is_failure=False)


def _stopped(status: Json) -> Iterator[Trouble]:
    active = [p for p in status["processes"] if p["state"] not in ("stopped", "exited")]
    served = {queue for process in active for queue in (process["queue"] or "").split(",")}
    ready = {queue["name"]: queue["ready"] or 0 for queue in status["queues"]}
    for program in status["programs"]:
        if unserved := [queue for queue in program["queues"] if queue not in served]:
            waiting = sum(ready.get(queue, 0) for queue in unserved)
            backlog = f", where {waiting:,} wait" if waiting else ""
            summary = f"{program['name']}: stopped, so nothing consumes {', '.join(unserved[:3])}"
            remedy = "start" if program["size"] else "scale"
            yield Trouble(summary + backlog, "", program["name"], False, remedy)
