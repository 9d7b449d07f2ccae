"""Says in words why something is not being consumed."""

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
    is_about_fleet: bool = False


def find_troubles(status: Json) -> list[Trouble]:
    stopped = list(_stopped(status))
    if len(stopped) > _MOST_OF_A_KIND:
        summary = f"{len(stopped)} programs are stopped, so their queues are not consumed"
        stopped = [Trouble(summary, is_failure=False, remedy="start")]
    problems = (_trouble(text, status, is_failure=True) for text in status["problems"])
    warnings = (_trouble(text, status, is_failure=False) for text in status["warnings"])
    return [*problems, *stopped, *warnings]


def shortened(troubles: list[Trouble]) -> list[Trouble]:
    """So that a bad day does not push every control off the screen."""
    most = _MOST_OF_A_KIND * 2
    if len(troubles) <= most:
        return troubles
    rest = troubles[most - 1 :]
    summaries = "\n".join(trouble.summary for trouble in rest)
    is_failure = any(trouble.is_failure for trouble in rest)
    return [*troubles[: most - 1], Trouble(f"{len(rest)} more", summaries, None, is_failure)]


def _trouble(text: str, status: Json, is_failure: bool) -> Trouble:
    """Where it has a button, that stands in for the command to try."""
    summary, *details = text.split("\n")
    output = "\n".join(line[4:] for line in details if line.startswith("  | "))
    match status["subjects"].get(text):
        case {"kind": "processes", "name": name}:
            return Trouble(summary, output, name, remedy="restart")
        case {"kind": "backlog", "name": name}:
            return Trouble(summary, program=name, is_failure=False)
        case {"kind": "dead_letters", "name": name}:
            return Trouble(summary, is_failure=False, dead_queue=name)
        case {"kind": "fleet"}:
            return Trouble(summary, is_failure=is_failure, is_about_fleet=True)
    return Trouble(summary, output if is_failure else "\n".join(details).strip(), None, is_failure)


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
