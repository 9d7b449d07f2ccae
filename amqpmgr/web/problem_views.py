"""Turns a `status` into the notices at the top of the overview."""

from collections.abc import Iterator
from typing import NamedTuple

from amqpmgr.control.protocol import Json
from amqpmgr.util.problems import ErrorCode, Problem, WarningCode, from_status

_MOST_STOPPED = 4
_MOST_SHOWN = 8


class ProblemView(NamedTuple):
    summary: str
    output: str = ""
    program: str | None = None
    is_failure: bool = True  # otherwise it may well be intended
    remedy: str | None = None  # the command that its button sends
    dead_queue: str | None = None  # the queue whose dead letters it is about
    is_about_fleet: bool = False


def problem_views(status: Json) -> list[ProblemView]:
    """Returns the problems, then the stopped programs, then the warnings."""
    stopped = list(_stopped(status))
    if len(stopped) > _MOST_STOPPED:
        summary = f"{len(stopped)} programs are stopped, so their queues are not consumed"
        stopped = [ProblemView(summary, is_failure=False, remedy="start")]
    views = [*stopped, *map(_view, from_status(status))]
    return sorted(views, key=lambda view: not view.is_failure)


def shortened(views: list[ProblemView]) -> list[ProblemView]:
    """Folds the last ones into one, so that a bad day does not push the controls off the screen."""
    if len(views) <= _MOST_SHOWN:
        return views
    shown, rest = views[: _MOST_SHOWN - 1], views[_MOST_SHOWN - 1 :]
    summaries = "\n".join(view.summary for view in rest)
    is_failure = any(view.is_failure for view in rest)
    return [*shown, ProblemView(f"{len(rest)} more", summaries, None, is_failure)]


def _view(problem: Problem) -> ProblemView:
    """Leaves out the advice wherever a button or a link stands in for it."""
    view = ProblemView(problem.summary, "\n".join(problem.output), None, not problem.is_warning)
    match problem.code:
        case ErrorCode.PROCESSES_UNHEALTHY:
            return view._replace(program=str(problem.parameters["program"]), remedy="restart")
        case WarningCode.BACKLOG_STUCK:
            return view._replace(program=str(problem.parameters["program"]))
        case WarningCode.DEAD_LETTERS:
            return view._replace(dead_queue=str(problem.parameters["queue"]))
    if problem.is_about_fleet:
        return view._replace(is_about_fleet=True)
    if problem.is_warning:
        return view._replace(output=problem.text.removeprefix(problem.summary).strip())
    return view


def _stopped(status: Json) -> Iterator[ProblemView]:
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
            yield ProblemView(summary + backlog, "", program["name"], False, remedy)
