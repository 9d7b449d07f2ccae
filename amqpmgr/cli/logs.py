"""`logs`: prints and follows the log files of processes."""

import sys
import time
from collections import defaultdict

import click

from amqpmgr.cli.common import call, config_option, config_path, paint, targets_argument
from amqpmgr.cli.tail import Tail
from amqpmgr.config.loader import load
from amqpmgr.control.targets import select
from amqpmgr.errors import Error, NoDaemonError

_FOLLOW_INTERVAL = 0.1
_LOOKUP_INTERVAL = 1.0


@click.command()
@targets_argument(required=True)
@click.option(
    "-n", "--lines", type=click.IntRange(0), default=20, help="From each log; 20 by default."
)
@click.option("-f", "--follow", is_flag=True, help="Go on printing, across rotation and restarts.")
@config_option
def logs(targets: tuple[str, ...], lines: int, follow: bool) -> None:
    """Print the output of processes.

    With several logs, each line starts with the name of its process. It works with no daemon too.
    """
    labels = _labels(targets)
    if not labels:
        raise Error(f"{' '.join(targets)} writes to no log file")
    tails = {pattern: Tail(pattern) for pattern in labels}
    for pattern, tail in tails.items():
        _show(tail.last_lines(lines, whole_only=follow), pattern, labels)
    next_lookup = time.monotonic() + _LOOKUP_INTERVAL
    while follow:
        found = {pattern: tail.new_lines() for pattern, tail in tails.items()}
        for pattern, new_lines in found.items():
            _show(new_lines, pattern, labels)
        if not any(found.values()):
            time.sleep(_FOLLOW_INTERVAL)
        if time.monotonic() > next_lookup:
            next_lookup = time.monotonic() + _LOOKUP_INTERVAL
            _follow_newcomers(targets, labels, tails)


def _follow_newcomers(
    targets: tuple[str, ...], labels: dict[str, str], tails: dict[str, Tail]
) -> None:
    try:
        labels |= _labels(targets)
    except Error:  # a pid that was a target has since been replaced
        return
    for pattern in labels.keys() - tails.keys():
        tails[pattern] = Tail(pattern)
        _show(tails[pattern].last_lines(20, whole_only=True), pattern, labels)


def _labels(targets: tuple[str, ...]) -> dict[str, str]:
    """For each log file, the name of whoever writes to it."""
    try:
        pairs = [(log["name"], log["file"]) for log in call("logs", targets=targets)["logs"]]
    except NoDaemonError:
        config = load(config_path())
        launches = select(targets, list(config.launches()), config.programs.values())
        pairs = [(launch.name, spec.pattern) for launch in launches for spec in launch.logs]
    writers = defaultdict(set)
    for name, pattern in pairs:
        if not pattern.startswith(("/dev/", "/proc/")) or pattern.startswith("/dev/shm/"):
            writers[pattern].add(name)
    return {pattern: _shared_name(sorted(names)) for pattern, names in writers.items()}


def _shared_name(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} +{len(names) - 1}"


def _show(lines: list[bytes], pattern: str, labels: dict[str, str]) -> None:
    prefix = ""
    if len(set(labels.values())) > 1:
        prefix = f"{labels[pattern].ljust(max(map(len, labels.values())))} | "
        prefix = paint(prefix, "cyan") if sys.stdout.isatty() else prefix
    if lines:
        click.echo(b"".join(prefix.encode() + line + b"\n" for line in lines), nl=False)
