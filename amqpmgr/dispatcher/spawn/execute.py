"""Runs a program's command as that program says, in a session of its own."""

import subprocess
from collections.abc import Sequence

from amqpmgr.config.launch import Launch
from amqpmgr.dispatcher.spawn.accounts import Account
from amqpmgr.dispatcher.spawn.limits import OpenFileLimit


def execute(
    launch: Launch,
    account: Account,
    environment: dict[str, str],
    outputs: Sequence[int],
    limit: OpenFileLimit,
    preload_socket: int | None = None,
) -> "subprocess.Popen[bytes]":
    """`outputs` are its stdout, and its stderr if that is kept apart."""
    passed = [] if preload_socket is None else [preload_socket]
    umask = launch.program.umask
    with limit.as_inherited():
        return subprocess.Popen(
            [*launch.argv, "--preload", str(preload_socket)] if passed else launch.argv,
            cwd=launch.directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=outputs[0],
            stderr=outputs[-1],
            pass_fds=passed,
            start_new_session=True,
            umask=-1 if umask is None else umask,
            **account.popen_options,
        )
