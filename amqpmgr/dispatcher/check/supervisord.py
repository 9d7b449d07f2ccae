"""Keeps a Supervisor file from being run by supervisord and amqpmgr at once."""

import os
from collections.abc import Iterator
from contextlib import suppress

from amqpmgr.config.model import Config
from amqpmgr.util import procfs
from amqpmgr.util.errors import Error


def live_supervisord(config: Config) -> int | None:
    """Returns the pid of the supervisord that is running this config, if any."""
    if settings := config.supervisord:
        path = settings.pidfile or f"{os.path.dirname(config.path)}/supervisord.pid"
        with suppress(OSError, ValueError), open(path, "rb") as file:
            if _is_supervisord(pid := int(file.read(20))):
                return pid
    return None


def refuse_live_supervisord(config: Config) -> None:
    if pid := live_supervisord(config):
        raise Error(
            f"supervisord is running as pid {pid}, so every process would run twice; "
            "run supervisorctl shutdown, and start again once it has exited"
        )


def supervisord_warnings(config: Config) -> Iterator[str]:
    if pid := live_supervisord(config):
        yield f"supervisord is running as pid {pid}; before start, run: supervisorctl shutdown"
    # If only its programs' files are included, we cannot tell which supervisord runs them.
    if not config.supervisord and any(p.process_name for p in config.programs.values()):
        for pid in filter(_is_supervisord, procfs.all_pids()):
            yield f"supervisord is running as pid {pid}; if it has these programs, each runs twice"


def _is_supervisord(pid: int) -> bool:
    # Its first word may be the interpreter. Later ones may name supervisord.conf.
    words = procfs.command_line(pid).split(b"\0")[:3]
    return bool({b"supervisord", b"supervisor.supervisord"} & set(map(os.path.basename, words)))
