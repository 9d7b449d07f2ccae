"""A port or socket that an application is served on, once it can be had."""

import grp
import os
import pwd
import socket
from collections.abc import Callable

from aiohttp import web

from amqpmgr.config.supervisor.http_servers import HttpServer
from amqpmgr.config.web import Web
from amqpmgr.control.listening import listen
from amqpmgr.util import files
from amqpmgr.util.errors import cause


class Endpoint:
    def __init__(
        self, app: web.Application, bind: Callable[[], socket.socket], name: str, citation: str
    ) -> None:
        # A handler that is cancelled when its client goes would otherwise follow a log for ever.
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2
        )
        self._bind = bind
        self._name = name
        self._citation = citation
        self._socket_path: str | None = None
        self.url: str | None = None

    async def open(self) -> str | None:
        """Returns why it cannot, if so."""
        if self.url:
            return None
        try:
            listener = self._bind()
        except (OSError, KeyError) as error:
            reason = os.strerror(number).lower() if (number := _errno(error)) else cause(error)
            return f"cannot open {self._name}: {reason}{self._citation}"
        address = listener.getsockname()
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()
        if isinstance(address, str):
            self._socket_path, self.url = address, f"unix://{address}"
        else:
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{address[1]}/"
        return None

    async def close(self) -> None:
        if self._socket_path:
            files.remove(self._socket_path)
        if self.url:
            await self._runner.cleanup()


def console_endpoint(settings: Web, app: web.Application) -> Endpoint:
    name = f"the console at {settings.host}:{settings.port}"
    return Endpoint(app, lambda: _tcp(settings.host, settings.port), name, settings.cite("port"))


def rpc_endpoint(server: HttpServer, app: web.Application) -> Endpoint:
    def bind() -> socket.socket:
        if server.port:
            return _tcp(*server.port)
        uid, gid = _owner(server.chown) if server.chown else (-1, -1)
        return listen(str(server.file), server.chmod, gid, uid)

    citation = server.cite("port" if server.port else "file")
    return Endpoint(app, bind, f"{server} for supervisorctl", citation)


def _tcp(host: str, port: int) -> socket.socket:
    return socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )


def _owner(chown: str) -> tuple[int, int]:
    user, _, group = chown.partition(":")
    uid = int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    if not group:
        return uid, -1
    return uid, int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid


def _errno(error: Exception) -> int:
    """Python's own text for a failed bind repeats the address."""
    number = getattr(error, "errno", None) or 0
    return max(number, 0)
