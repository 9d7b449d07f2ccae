"""Keeps a Supervisor file from being run by supervisord and amqpmgr at once."""

import os
from contextlib import suppress

from amqpmgr.config.model import Config
from amqpmgr.dispatcher import procfs
from amqpmgr.errors import Error


def refuse_live_supervisord(config: Config) -> None:
    if not config.supervisord:
        return
    path = config.supervisord.pidfile or f"{os.path.dirname(config.path)}/supervisord.pid"
    with suppress(OSError, ValueError), open(path, "rb") as file:
        pid = int(file.read(20))
        # Its first word may be the interpreter. Later ones may name supervisord.conf.
        words = procfs.command_line(pid).split(b"\0")[:3]
        if {b"supervisord", b"supervisor.supervisord"} & set(map(os.path.basename, words)):
            raise Error(
                f"supervisord is running as pid {pid} ({path}), so every process would run twice; "
                "first run: supervisorctl shutdown"
            )
