"""`status` and `events`."""

import json
import time
from typing import Any

import click

from amqpmgr.cli.common import call, config_option, json_option, paint, show_json, targets_argument
from amqpmgr.control.status_text import moment, status_text
from amqpmgr.errors import Error

EXIT_PROBLEM = 3
_FOLLOW_INTERVAL = 0.25


@click.command()
@targets_argument(required=False)
@json_option
@config_option
def status(targets: tuple[str, ...], as_json: bool) -> None:
    """Show problems, then processes and queues.

    Exits 3 if there is a problem, and 4 if no daemon is running.
    """
    result = call("status", targets=targets or ["all"])
    if as_json:
        show_json(result)
    else:
        click.echo(status_text(result, paint))
    if result["problems"]:
        raise SystemExit(EXIT_PROBLEM)


@click.command()
@click.option("-n", "--lines", type=click.IntRange(0), default=50, help="How many; 50 by default.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing new events.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with -f, an event to a line.")
@config_option
def events(lines: int, follow: bool, as_json: bool) -> None:
    """Show what happened, and who asked for it."""
    found = call("events", limit=max(lines, 1))["events"]
    shown = found if lines else []
    if as_json and not follow:
        show_json({"events": shown})
        return
    last_id = found[-1]["id"] if found else 0
    while True:
        for event in shown:
            click.echo(json.dumps(event) if as_json else _event_text(event))
            last_id = event["id"]
        if not follow:
            return
        time.sleep(_FOLLOW_INTERVAL)
        try:
            shown = call("events", after=last_id)["events"]
        except Error:  # the next daemon carries the history on
            shown = []


def _event_text(event: dict[str, Any]) -> str:
    when = moment(event["time"])
    summary, *details = event["text"].split("\n")
    if event["level"] not in ("INFO", "NOTICE"):
        summary = paint(summary, "red")
    by = f" (by {event['by']})" if event["by"] else ""
    return "\n    ".join((f"{when}  {event['subject']}: {summary}{by}", *details))
