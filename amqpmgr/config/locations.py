"""Where the config is, and where an instance keeps the files that the config does not place."""

import hashlib
import os
import re
import socket
from contextlib import suppress
from dataclasses import replace

from amqpmgr.config.kinds import absolute, strftime_literal
from amqpmgr.config.sections import Common
from amqpmgr.errors import UsageError

SEARCHED = ("./amqp.ini", "./conf/amqp.ini", "/etc/amqpmgr/amqp.ini")
# Links in the state folder: to the config that it belongs to, and to the socket that is in use.
CONFIG_LINK = "config"
SOCKET_LINK = "socket"


def find_config(given: str | None) -> str:
    """The absolute path of the config, spelled with the links that the user went through."""
    path = given or os.environ.get("AMQPMGR_CONFIG") or next(filter(os.path.isfile, SEARCHED), None)
    if not path:
        raise UsageError(
            f"no config at {', '.join(SEARCHED)}; name one with -c FILE, or run: amqpmgr init"
        )
    if os.path.isdir(path):
        path = os.path.join(path, "amqp.ini")
    return absolute(path, "/" if os.path.isabs(path) else _working_folder())


def _working_folder() -> str:
    """Unlike getcwd, $PWD still says `current` after `cd /srv/app/current`."""
    logical = os.environ.get("PWD", "")
    with suppress(OSError):
        if os.path.isabs(logical) and os.path.samefile(logical, "."):
            return logical
    return os.getcwd()


def with_locations(common: Common, config_path: str) -> Common:
    state = common.state_dir or _default_state_dir(config_path)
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


def state_root() -> str:
    """Depends on no variable, so that a shell, cron and systemd all find the same instance."""
    import pwd

    user = os.geteuid()
    if user == 0:
        return "/var/lib/amqpmgr"
    with suppress(KeyError, OSError):
        home = pwd.getpwuid(user).pw_dir
        if os.stat(home).st_uid == user:
            return f"{home}/.local/state/amqpmgr"
    return f"/var/tmp/amqpmgr-{user}"


def _default_state_dir(config_path: str) -> str:
    root = state_root()
    label = re.sub(r"[^A-Za-z0-9]", "", os.path.basename(os.path.dirname(config_path)))[:16]
    own = f"{root}/{label}-{hashlib.sha256(os.fsencode(config_path)).hexdigest()[:10]}"
    if not os.path.isdir(own) and os.path.isdir(root):
        # The same file reached through another link is the same instance.
        real = os.path.realpath(config_path)
        with suppress(OSError):
            for other in sorted(os.listdir(root)):
                if os.path.realpath(f"{root}/{other}/{CONFIG_LINK}") == real:
                    return f"{root}/{other}"
    return own
