"""Sends one command to the dispatcher and waits for its answer."""

import json
import socket
from collections.abc import Callable
from typing import Any

from amqpmgr.control.commands import COMMANDS
from amqpmgr.control.protocol import encode, result_of
from amqpmgr.util.errors import Error, NoDaemonError, cause

_ANSWER_TIMEOUT = 10.0


class NotListeningError(NoDaemonError):
    """Nothing listens on the socket, so the command was certainly not received."""


def call(
    path: str, command: str, progress: Callable[[str], None] | None = None, **arguments: object
) -> Any:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_TIMEOUT)
        try:
            connection.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            raise NotListeningError(f"no daemon is running at {path}; try: amqpmgr start") from None
        except OSError as error:
            raise Error(f"cannot connect to {path}: {cause(error)}") from None
        is_instant = command in COMMANDS and COMMANDS[command].is_instant
        if not is_instant or arguments.keys() & {"node", "fleet"}:
            connection.settimeout(None)  # the daemon limits how long these take
        try:
            connection.sendall(encode(command=command, progress=bool(progress), **arguments))
            with connection.makefile("rb") as lines:
                for answer in map(json.loads, lines):
                    if "ok" in answer:
                        return result_of(answer)
                    if progress:
                        progress(answer["progress"])
        except TimeoutError:
            raise Error(f"the daemon at {path} did not answer in {_ANSWER_TIMEOUT:g} s") from None
        except (ConnectionError, ValueError):
            pass
    raise NoDaemonError(f"the daemon at {path} went away before it answered")
