"""Turns `status` into the pieces of the overview, each with a key, so that only changes travel."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from markupsafe import Markup

from amqpmgr.config.queue import TUBE_FIGURES
from amqpmgr.control.protocol import Json
from amqpmgr.web.rendering import templates
from amqpmgr.web.troubles import Trouble, find_troubles, shortened


class RenderedOverview(NamedTuple):
    """The overview at one moment."""

    pieces: dict[str, Markup]  # HTML, by key
    layout: dict[str, list[str]]  # the keys of each program's rows


class OverviewRenderer:
    def __init__(self, node: str | None) -> None:
        self._node = node
        self._rendered: dict[str, tuple[Json, Markup]] = {}
        self._started: dict[int, int] = {}

    def picture(self, status: Json) -> RenderedOverview:
        programs = {program["name"]: program for program in status["programs"]}
        troubles = find_troubles(status)
        ailing = {trouble.program for trouble in troubles if trouble.is_failure}
        inputs = {"summary": ("summary", _summary(status, troubles))}
        layout: dict[str, list[str]] = {name: [] for name in programs}
        # Replacements go last, so that a restart moves no row away from under the pointer.
        for key, row in sorted(self._rows(status), key=lambda item: not item[0].endswith(" 1")):
            inputs[key] = "row", row
            layout.setdefault(row["program"], []).append(key)
        for name in layout:  # one that has left the config may still be draining
            program = programs.get(name, _GONE)
            shown = {key: program[key] for key in (*_GONE, *TUBE_FIGURES) if key in program}
            inputs[f"head {name}"] = "head", shown | {"name": name, "is_ailing": name in ailing}
        self._rendered = {key: self._render(key, *given) for key, given in inputs.items()}
        return RenderedOverview({key: html for key, (_, html) in self._rendered.items()}, layout)

    def _render(self, key: str, macro: str, values: Json) -> tuple[Json, Markup]:
        if (last := self._rendered.get(key)) and last[0] == values:
            return last
        draw = getattr(templates.get_template("pieces.html").module, macro)
        return values, draw(key, values | {"node": self._node})

    def _rows(self, status: Json) -> Iterator[tuple[str, Json]]:
        uptimes = {p["pid"]: p["uptime"] for p in status["processes"] if p["pid"]}
        # The browser counts uptime on from a fixed start, or every row would change every second.
        now = time.monotonic()
        self._started = {
            pid: self._started.get(pid, round(now - up)) for pid, up in uptimes.items()
        }
        namesakes: Counter[str] = Counter()
        for process in status["processes"]:
            name, pid = process["name"], process["pid"]
            namesakes[name] += 1  # during a restart there are two
            yield (
                f"row {name} {namesakes[name]}",
                {
                    **{key: process[key] for key in _ROW_KEYS},
                    "target": name if ":" in name else f"{name}:{name}",
                    "parent": status["pid"] if pid else None,
                    "started": self._started.get(pid),
                },
            )


_ROW_KEYS = (
    "name",
    "program",
    "queue",
    "state",
    "health",
    "reason",
    "pid",
    "restarts",
    "cpu",
    "memory",
)
_GONE: Json = {
    "group": None,
    "queues": [],
    "pools": 0,
    "size": 0,
    "running": 0,
    "ready": None,
    "consumers": None,
    **dict.fromkeys(("scaling", "unacked", "rate_in", "rate_out", "time_to_clear")),
}


def _summary(status: Json, troubles: list[Trouble]) -> Json:
    def total(figure: str) -> int | None:
        known = [queue[figure] for queue in status["queues"] if queue[figure] is not None]
        return sum(known) if known else None

    programs = status["programs"]
    groups: dict[str, Counter[str]] = {}
    for program in (program for program in programs if program["group"]):
        counts = groups.setdefault(program["group"], Counter())
        counts.update(programs=1, running=program["running"], size=program["size"])
    return {
        "troubles": shortened(troubles),
        "is_shutting_down": status["shutting_down"],
        "programs": len(programs),
        "groups": dict(sorted(groups.items())),
        # Only the broker can vouch for that, and it does not count consumers that poll.
        "is_consumed": status["queues"] and all(queue["consumers"] for queue in status["queues"]),
        "running": sum(program["running"] for program in programs),
        "size": sum(program["size"] for program in programs),
        "queues": len(status["queues"]),
        "ready": total("ready"),
        "consumers": total("consumers"),
    }
