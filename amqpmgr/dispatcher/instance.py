"""The files that only one dispatcher may have at a time: state folder, locks and socket."""

from contextlib import ExitStack, suppress

from amqpmgr.config.model import Config
from amqpmgr.control.server import ControlServer, Execute
from amqpmgr.dispatcher.service import Service
from amqpmgr.dispatcher.spawn.accounts import socket_gid
from amqpmgr.dispatcher.state_dir import StateDir
from amqpmgr.transports.base import Address
from amqpmgr.util import files
from amqpmgr.util.errors import AlreadyRunningError, Error


class Instance(Service):
    """Each `claim_…` raises Error if the file cannot be used, or another dispatcher has it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._locks: list[files.PidLock] = []
        self._claims = ExitStack()
        self.state = StateDir(config.common.state_dir)

    def claim_state_dir(self) -> None:
        config, state = self._config, self.state
        with config.common.using("state_dir", state.path):
            state.create()
            try:
                self.claim_lock(state.lock)
            except files.LockHeldError as error:
                raise AlreadyRunningError(f"cannot use {state.path}: {error}") from None
            state.point_to(config.path, config.common.unix)
            self._id = state.instance_id()

    def claim_pid_file(self) -> None:
        common = self._config.common
        with common.using("pidfile", common.pidfile):
            files.refuse_unless_pid_file(common.pidfile)
            self.claim_lock(common.pidfile)

    def claim_socket(self) -> ControlServer:
        common = self._config.common
        with common.using("unix", common.unix):
            mode = common.socket_mode or (0o660 if common.socket_group else 0o600)
            server = ControlServer(common.unix, mode, socket_gid(common))
        self._claims.callback(server.close)
        return server

    def claim_lock(self, path: str) -> None:
        self._locks.append(self._claims.enter_context(files.PidLock(path)))

    def address(self, back_end: str, purpose: str) -> Address | None:
        """Returns this instance's own queue on that back end, if the back end is a server."""
        server = self._config.server(back_end)
        return Address(server, f"amqpmgr.{self._id}.{purpose}") if server else None

    def repair(self) -> None:
        for repair in (self.state.repair, *(lock.repair for lock in self._locks)):
            with suppress(OSError, Error):
                repair()

    def close(self) -> None:
        self._claims.close()


class ControlSocket(Service):
    """Answers commands on the socket that `Instance` has claimed."""

    def __init__(self, server: ControlServer, execute: Execute) -> None:
        self._server = server
        self._execute = execute

    def start(self) -> None:
        self._server.serve(self._execute)

    def repair(self) -> None:
        self._server.repair(self._execute)

    async def stop(self) -> None:
        await self._server.finish_answers()
