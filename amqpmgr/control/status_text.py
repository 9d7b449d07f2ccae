"""Lays out the result of `status` for people."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Paint = Callable[[str, str], str]  # takes text and the name of a colour

_COLOURS = {
    "running": "green",
    "ok": "green",
    "starting": "yellow",
    "stopping": "yellow",
    "backoff": "yellow",
    "held": "yellow",
    "SUCCESS": "green",
    "RETRY": "yellow",
    "FAILURE": "red",
    "fatal": "red",
    "up": "green",
    "lost": "red",
    "crashing": "red",
    "stalled": "red",
    "disconnected": "red",
}


def _plain(text: str, _colour: str) -> str:
    return text


def status_text(status: dict[str, Any], paint: Paint = _plain) -> str:
    blocks = [problem_text(problem, paint) for problem in status["problems"]]
    blocks.append(process_table(status["processes"], paint))
    if queues := status["queues"]:
        blocks.append(queue_table(queues))
    blocks += filter(None, ["\n".join(_scaling_lines(status["programs"]))])
    blocks += (f"{paint('warning:', 'yellow')} {warning}" for warning in status["warnings"])
    return "\n\n".join(blocks)


def nodes_text(fleet: dict[str, Any], paint: Paint = _plain) -> str:
    headings = ("NODE", "STATE", "RUNNING", "FAILING", "LOAD", "FREE", "VERSION", "LAST SEEN", "")
    rows = [
        (
            node["name"],
            node["state"],
            f"{node['running']} of {node['size']}",
            node["failing"],
            f"{node['load']:.2f} of {node['cpus']}",
            size(node["free_memory"]),
            node["version"],
            "now" if node["state"] == "up" else moment(node["last_seen"]),
            ", ".join(["leader"] * node["leads"] + ["this node"] * node["is_here"]),
        )
        for node in fleet["nodes"]
    ]
    blocks = [problem_text(problem, paint) for problem in fleet["problems"]]
    blocks.append(table(headings, rows, paint))
    blocks += (f"{paint('warning:', 'yellow')} {warning}" for warning in fleet["warnings"])
    return "\n\n".join(blocks)


def process_table(processes: Sequence[dict[str, Any]], paint: Paint = _plain) -> str:
    if not processes:
        return "no processes"
    headings = ("PROCESS", "STATE", "HEALTH", "PID", "UPTIME", "RESTARTS", "QUEUE")
    rows = [
        (
            process["name"],
            process["state"],
            process["health"],
            process["pid"],
            span(process["uptime"]) if process["pid"] else None,
            process["restarts"],
            process["queue"],
        )
        for process in processes
    ]
    return table(headings, rows, paint)


def queue_table(queues: Sequence[dict[str, Any]]) -> str:
    keys = ["ready", "unacked", "consumers"]
    if any("buried" in queue for queue in queues):
        keys += ["delayed", "buried"]  # its reserved jobs are the unacked ones
    if any(queue.get("dead") and "buried" not in queue for queue in queues):
        keys += ["dead"]
    rows = [
        (
            queue["name"],
            *map(queue.get, keys),
            queue["rate_in"],
            queue["rate_out"],
            clears_in(queue),
        )
        for queue in queues
    ]
    return table(("QUEUE", *map(str.upper, keys), "IN/S", "OUT/S", "CLEARS IN"), rows)


def clears_in(figures: dict[str, Any]) -> str | None:
    seconds = figures["time_to_clear"]
    return span(seconds + 0.99) if seconds else None


def _scaling_lines(programs: Sequence[dict[str, Any]]) -> Iterator[str]:
    for program in programs:
        if scaling := program["scaling"]:
            yield f"{program['name']}: {scaling_text(scaling)}"


def scaling_text(scaling: dict[str, Any]) -> str:
    bounds = f"from {scaling['minprocs']} to {scaling['maxprocs']}"
    if scaling["pinned"]:
        return f"pinned; with auto it would scale {bounds}"
    return f"scales {bounds}" + (f", but {scaling['obstacle']}" if scaling["obstacle"] else "")


def table(headings: Sequence[str], rows: Sequence[Sequence[object]], paint: Paint = _plain) -> str:
    cells = [headings, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def show(heading: str, cell: str, width: int) -> str:
        colour = _COLOURS.get(cell) if heading in ("STATE", "HEALTH") else None
        return (paint(cell, colour) if colour else cell) + " " * (width - len(cell))

    return "\n".join("  ".join(map(show, headings, row, widths)).rstrip() for row in cells)


def span(seconds: float) -> str:
    """The two largest units: 42s, 3m07s, 5h12m, 2d03h."""
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def size(value: int) -> str:
    return f"{value / 2**30:.1f} GB" if value >= 2**30 else f"{value / 2**20:.0f} MB"


def problem_text(problem: str, paint: Paint) -> str:
    summary, newline, details = problem.partition("\n")
    return paint(f"! {summary}", "red") + newline + details


def moment(timestamp: float | None) -> str | None:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp)) if timestamp else None
