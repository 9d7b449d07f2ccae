"""Looks up the users and groups that the config names."""

import grp
import os
import pwd
from typing import Any, NamedTuple

from amqpmgr.config.program import Program
from amqpmgr.config.sections import Common
from amqpmgr.util.errors import Error


class Account(NamedTuple):
    uid: int
    environment: dict[str, str]
    popen_options: dict[str, Any]


def account_for(program: Program) -> Account:
    if program.user is None:
        return Account(os.geteuid(), {}, {})
    try:
        user = program.user
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        raise Error(f"there is no user {program.user}{program.cite('user')}") from None
    environment = {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
    if entry.pw_uid == os.geteuid():
        return Account(entry.pw_uid, environment, {})
    if os.geteuid() != 0:
        raise Error(f"only root can run a process as {program.user}{program.cite('user')}")
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    options = {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": groups}
    return Account(entry.pw_uid, environment, options)


def socket_gid(common: Common) -> int:
    """Returns the socket's group id, or -1 to leave the group as it is."""
    if (name := common.socket_group) is None:
        return -1
    try:
        gid = int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise Error(f"there is no group {name}{common.cite('socket_group')}") from None
    if os.geteuid() != 0 and gid not in (os.getegid(), *os.getgroups()):
        raise Error(f"this user is not in the group {name}{common.cite('socket_group')}")
    return gid
