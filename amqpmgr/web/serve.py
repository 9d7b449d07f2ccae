"""Runs the web process: opens its ports and sockets, and says which it got."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack

from amqpmgr.config.model import Config
from amqpmgr.control.web_files import Announcement
from amqpmgr.util import files
from amqpmgr.util.errors import Error
from amqpmgr.web.app import console_app, rpc_app
from amqpmgr.web.endpoints import Endpoint, console_endpoint, rpc_endpoint
from amqpmgr.web.site import Site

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
