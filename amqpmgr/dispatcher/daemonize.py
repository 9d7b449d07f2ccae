"""Starts the dispatcher as a daemon, and waits for the outcome of its first starts.

python-daemon's own parent exits 0 at once, whatever follows. So the caller stays one fork above
it, and reads the outcome from a pipe.
"""

import json
import logging
import os
import sys
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from daemon import DaemonContext

from amqpmgr.config.model import Config
from amqpmgr.dispatcher.serve import serve
from amqpmgr.util.errors import AlreadyRunningError, Error

log = logging.getLogger(__name__)


def start_daemon(config: Config) -> dict[str, Any]:
    """Returns the `errors` and `notes` of the first starts. Raises Error if no daemon is up."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    if not (middle := os.fork()):
        os.close(reading)
        _become_daemon(config, writing)
    os.close(writing)
    with suppress(ChildProcessError):  # SIGCHLD may have been inherited as ignored
        os.waitpid(middle, 0)
    with open(reading, "rb") as pipe:
        line = pipe.readline()
    if not line:
        raise Error("the daemon died as it started; see why with: amqpmgr start --foreground")
    outcome: dict[str, Any] = json.loads(line)
    if "failure" in outcome:
        raise (AlreadyRunningError if outcome["is_running"] else Error)(outcome["failure"])
    return outcome


def _become_daemon(config: Config, pipe: int) -> NoReturn:
    unannounced = [pipe]

    def announce(outcome: dict[str, Any]) -> None:
        # Whoever ran `start` may have given up.
        with suppress(OSError, IndexError), open(unannounced.pop(), "w") as file:
            file.write(json.dumps(outcome) + "\n")

    code = 1
    try:
        # Children inherit all of this, so none of python-daemon's defaults is wanted.
        umask = os.umask(0)
        DaemonContext(
            detach_process=True,
            files_preserve=[pipe],
            umask=umask,
            prevent_core=False,
            signal_map={},
        ).open()
        code = serve(config, announce)
    except Error as error:
        announce({"failure": str(error), "is_running": isinstance(error, AlreadyRunningError)})
    except BaseException:
        log.critical("the daemon crashed; its consumers run on", exc_info=True)
        announce({"failure": traceback.format_exc(), "is_running": False})
    finally:
        os._exit(code)
