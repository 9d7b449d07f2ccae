"""Finds the config, and gives the default paths of an instance's own files."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from amqpmgr.config.findings import Findings
from amqpmgr.config.ini import read_file
from amqpmgr.config.keys import SectionReader
from amqpmgr.config.kinds import absolute, strftime_literal
from amqpmgr.config.sections import Common
from amqpmgr.util.digests import digest
from amqpmgr.util.errors import UsageError

SEARCHED = ("./amqp.ini", "./conf/amqp.ini", "/etc/amqpmgr/amqp.ini")
# Links in the state folder: to the config that it belongs to, and to the socket that is in use.
CONFIG_LINK = "config"
SOCKET_LINK = "socket"
STATE_LOCK = "lock"
FIFO_FOLDER = "output"


def find_config(given: str | None) -> str:
    """Returns the absolute path of the config, without resolving links."""
    path = given or os.environ.get("AMQPMGR_CONFIG") or next(filter(os.path.isfile, SEARCHED), None)
    if not path:
        raise UsageError(
            f"no config at {', '.join(SEARCHED)}; name one with -c FILE, or run: amqpmgr init"
        )
    if os.path.isdir(path):
        path = os.path.join(path, "amqp.ini")
    return absolute(path, "/" if os.path.isabs(path) else _working_folder())


def _working_folder() -> str:
    """Prefers $PWD, which unlike getcwd still says `current` after `cd /srv/app/current`."""
    logical = os.environ.get("PWD", "")
    with suppress(OSError):
        if os.path.isabs(logical) and os.path.samefile(logical, "."):
            return logical
    return os.getcwd()


def load_common(path: str) -> Common:
    """Reads just enough to find the socket: a typo elsewhere must not lock an operator out."""
    findings = Findings()
    if not (sections := read_file(path, path, findings)):
        findings.raise_mistakes()
    entries = (entry for s in sections if s.kind == "common" for entry in s.entries)
    reader = SectionReader(Common, findings).add_all(entries, "[common]", os.path.dirname(path))
    return with_locations(Common(**reader.values), path)


def with_locations(common: Common, config_path: str) -> Common:
    state = common.state_dir or _default_state_dir(config_path, os.geteuid())
    folder, name = os.path.split(config_path)
    # Under another name it may share its folder with other configs.
    beside_config = name == "amqp.ini" and os.access(folder, os.W_OK)
    return replace(
        common,
        state_dir=state,
        access_log=common.access_log or strftime_literal(f"{state}/logs/access.log"),
        error_log=common.error_log or strftime_literal(f"{state}/logs/error.log"),
        pidfile=common.pidfile or f"{state}/amqpmgr.pid",
        unix=common.unix or f"{state}/amqpmgr.sock",
        process_file=common.process_file
        or f"{folder if beside_config else state}/process_manager.ini",
        node=common.node or socket.gethostname().partition(".")[0],
    )


def socket_path(common: Common) -> str:
    """Finds a running daemon even after `unix` was changed in its config."""
    if not os.path.exists(common.unix):
        with suppress(OSError):
            if os.path.exists(in_use := os.readlink(f"{common.state_dir}/{SOCKET_LINK}")):
                return in_use
    return common.unix


def process_file_lock(process_file: str) -> str:
    folder, name = os.path.split(os.path.realpath(process_file))
    return f"{folder}/.{name}.lock"


def locks(common: Common, config_path: str) -> Iterator[str]:
    """Yields the lock files that a daemon on this config would hold, under any account."""
    yield f"{common.state_dir}/{STATE_LOCK}"
    yield process_file_lock(common.process_file)
    if os.path.dirname(common.state_dir) == state_root(os.geteuid()):
        for user in {0, os.stat(config_path).st_uid}:
            yield f"{_default_state_dir(config_path, user)}/{STATE_LOCK}"
        if config_path.endswith("/amqp.ini"):
            yield process_file_lock(f"{os.path.dirname(config_path)}/process_manager.ini")


def state_root(user: int) -> str:
    """Returns the parent of a user's state folders.

    It depends on no variable, so that a shell, cron and systemd all find the same instance.
    """
    import pwd

    if user == 0:
        return "/var/lib/amqpmgr"
    with suppress(KeyError, OSError):
        home = pwd.getpwuid(user).pw_dir
        if os.stat(home).st_uid == user:
            return f"{home}/.local/state/amqpmgr"
    return f"/var/tmp/amqpmgr-{user}"


def _default_state_dir(config_path: str, user: int) -> str:
    root = state_root(user)
    label = re.sub(r"[^A-Za-z0-9]", "", os.path.basename(os.path.dirname(config_path)))[:16]
    own = f"{root}/{label}-{digest(os.fsencode(config_path), 5)}"
    if not os.path.isdir(own) and os.path.isdir(root):
        # The same file reached through another link is the same instance.
        real = os.path.realpath(config_path)
        with suppress(OSError):
            for other in sorted(os.listdir(root)):
                if os.path.realpath(f"{root}/{other}/{CONFIG_LINK}") == real:
                    return f"{root}/{other}"
    return own
