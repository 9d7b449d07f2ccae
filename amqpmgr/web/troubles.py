"""Says in words why something is not being consumed."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from amqpmgr.control.protocol import Json

_MOST_OF_A_KIND = 4


class Trouble(NamedTuple):
    summary: str
    output: str = ""
    program: str | None = None
    is_failure: bool = True  # otherwise it may well be meant
    remedy: str | None = None  # the command that its button gives
    dead_queue: str | None = None  # whose dead letters it is about

    @property
    def is_about_fleet(self) -> bool:
        return bool(re.search(r"\bfleet\b|nodes are named|is lost, last seen", self.summary))


def find_troubles(status: Json) -> list[Trouble]:
    stopped = list(_stopped(status))
    if len(stopped) > _MOST_OF_A_KIND:
        summary = f"{len(stopped)} programs are stopped, so their queues are not consumed"
        stopped = [Trouble(summary, is_failure=False, remedy="start")]
    return [*_failures(status), *stopped, *map(_warning, status["warnings"])]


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
    if about := re.fullmatch(r"\s*try: amqpmgr logs '?([^']+)'?", advice):
        return Trouble(summary, program=about[1], is_failure=False)
    return Trouble(summary, advice.strip(), is_failure=False)


def _stopped(status: Json) -> Iterator[Trouble]:
    active = [p for p in status["processes"] if p["state"] not in ("stopped", "exited")]
    served = {queue for process in active for queue in (process["queue"] or "").split(",")}
    if status["fleet"]:  # another node may
        served |= {queue["name"] for queue in status["queues"] if queue["consumers"]}
    ready = {queue["name"]: queue["ready"] or 0 for queue in status["queues"]}
    for program in status["programs"]:
        if not program["size"] and program["scaling"] and not program["scaling"]["pinned"]:
            continue  # it starts with its next message
        if unserved := [queue for queue in program["queues"] if queue not in served]:
            waiting = sum(ready.get(queue, 0) for queue in unserved)
            backlog = f", where {waiting:,} wait" if waiting else ""
            summary = f"{program['name']}: stopped, so nothing consumes {', '.join(unserved[:3])}"
            remedy = "start" if program["size"] else "scale"
            yield Trouble(summary + backlog, "", program["name"], False, remedy)
