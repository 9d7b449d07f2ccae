"""Runs the web process: opens its ports and sockets, and says which it got."""

import asyncio
import grp
import logging
import os
import pwd
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack

from aiohttp import web

from amqpmgr.config.model import Config
from amqpmgr.config.sections import Web
from amqpmgr.config.supervisor.http_servers import HttpServer
from amqpmgr.control.listening import listen
from amqpmgr.control.web_files import Announcement
from amqpmgr.util import files
from amqpmgr.util.errors import Error, cause
from amqpmgr.web.app import console_app, rpc_app
from amqpmgr.web.site import Site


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


_RETRY_INTERVAL = 2.0

log = logging.getLogger(__name__)


def serve(config: Config, on_listening: Callable[[str], None] | None = None) -> None:
    """With `on_listening` it runs alone, and gives that the sign-in link."""
    logging.basicConfig(format="%(message)s")
    # It logs a traceback for every malformed request, which anybody can send.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    asyncio.run(_serve(config, on_listening))


async def _serve(config: Config, on_listening: Callable[[str], None] | None) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    site, parent = Site(config), os.getppid()
    async with AsyncExitStack() as cleanup:
        path = site.files.standalone_lock if on_listening else site.files.supervised_lock
        try:
            lock = cleanup.enter_context(files.PidLock(path))
        except files.LockHeldError as error:
            raise Error(f"cannot run the console: {error}") from None
        endpoints = [rpc_endpoint(server, rpc_app(site, server)) for server in config.http_servers]
        console = None
        if config.web.enabled or on_listening:
            console = console_endpoint(config.web, console_app(site))
            endpoints.append(console)
            cleanup.callback(asyncio.create_task(site.history.record_forever()).cancel)
        for endpoint in endpoints:
            cleanup.push_async_callback(endpoint.close)
        announcement = await _open(endpoints, console, site)
        if on_listening:
            if not announcement.url:
                raise Error("\n".join(announcement.warnings))
            on_listening(site.credentials.link(announcement.url))
        for warning in announcement.warnings:
            log.warning("%s", warning)
        while not stopping.is_set():
            try:
                await asyncio.wait_for(stopping.wait(), _RETRY_INTERVAL)
            except TimeoutError:
                if os.getppid() != parent and not on_listening and not os.path.exists(path):
                    return  # its dispatcher has died and its files are gone: nobody would end it
                lock.repair()
                await _open(endpoints, console, site)


async def _open(endpoints: list[Endpoint], console: Endpoint | None, site: Site) -> Announcement:
    """Opens those that are not open yet."""
    troubles = [await endpoint.open() for endpoint in endpoints]
    url = console and console.url and (site.config.web.url or console.url)
    announcement = Announcement(url or None, tuple(filter(None, troubles)))
    if announcement != site.files.announcement():
        site.files.announce(os.getpid(), announcement)
    return announcement
