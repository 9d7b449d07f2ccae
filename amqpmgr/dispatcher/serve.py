"""Runs a dispatcher in this process, from its first start to its exit."""

import asyncio
import ctypes
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from amqpmgr.config.model import Config
from amqpmgr.control.server import Caller
from amqpmgr.dispatcher.deploy.reload import ReloadScope
from amqpmgr.dispatcher.dispatcher import Dispatcher
from amqpmgr.dispatcher.service import Services
from amqpmgr.dispatcher.supervisor.table import Table

FIRST_STARTS_TIMEOUT = 30.0
_M_MMAP_THRESHOLD = -3  # from malloc.h

Announce = Callable[[dict[str, Any]], None]

log = logging.getLogger(__name__)


def serve(config: Config, announce: Announce | None = None) -> int:
    """Runs until shutdown, and returns the exit code. `announce` gets the result of the start."""
    _reset_inherited_signals()
    _free_large_buffers_at_once()
    return asyncio.run(_serve(config, announce))


async def _serve(config: Config, announce: Announce | None) -> int:
    with closing(Services()) as services:
        dispatcher = Dispatcher(config, services, in_foreground=not announce)
        first_starts = asyncio.create_task(dispatcher.start())
        _handle_signals(dispatcher)
        await dispatcher.web.until_announced()  # supervisorctl must work once it is ready
        _notify_systemd("READY=1")
        if url := dispatcher.web.announcement().url:
            log.info("the console is at %s; for a sign-in link: amqpmgr web --link", url)
        finished = asyncio.create_task(dispatcher.finished.wait())
        await asyncio.wait(
            [first_starts, finished],
            timeout=FIRST_STARTS_TIMEOUT,
            return_when=asyncio.FIRST_COMPLETED,
        )
        if announce:
            outcome = first_starts.result() if first_starts.done() else None
            errors = [config.redact(error) for error in outcome.errors] if outcome else []
            if dispatcher.exit_code:
                errors.append("the daemon is exiting, since a process is fatal (exit_on_fatal)")
            announce({"errors": errors, "notes": outcome.notes if outcome else []})
        await finished
        _notify_systemd("STOPPING=1")
        await dispatcher.stop()
    return dispatcher.exit_code


def _free_large_buffers_at_once() -> None:
    """Keeps glibc from holding on to the memory of a large message, once for each thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1024 * 1024)


def _reset_inherited_signals() -> None:
    """Keeps children from inheriting ignored or blocked signals. Exec resets handled ones."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    restored_by_popen = (signal.SIGPIPE, signal.SIGXFSZ)
    for number in signal.valid_signals():
        if signal.getsignal(number) == signal.SIG_IGN and number not in restored_by_popen:
            signal.signal(number, lambda *_: None)


def _handle_signals(dispatcher: Dispatcher) -> None:
    def shut_down(name: str) -> None:
        if dispatcher.context.is_closing and name == "SIGINT":  # a second Ctrl-C
            for process in dispatcher.table.processes:
                if process.child:
                    process.kill_overdue()
        dispatcher.context.run_in_background(dispatcher.shut_down(name, keep_running=False))

    async def on_hangup() -> None:
        if not dispatcher.context.is_closing:
            result = await dispatcher.reloader.reload(Caller("SIGHUP"), ReloadScope(), False)
            if stale := result["needs_new_daemon"]:
                log.warning("reload: only a new daemon applies %s", ", ".join(stale))

    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        loop.add_signal_handler(number, shut_down, number.name)
    loop.add_signal_handler(
        signal.SIGHUP, lambda: dispatcher.context.run_in_background(on_hangup())
    )
    # A logrotate script sends these to have logs reopened, which every write does anyway.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        loop.add_signal_handler(number, lambda: None)
    if os.getpid() == 1:
        loop.add_signal_handler(signal.SIGCHLD, _reap_orphans, dispatcher.table)


def _reap_orphans(table: Table) -> None:
    """Reaps the orphans that pid 1 inherits, and keeps the exit status of its own children."""
    children = {process.pid: process.child for process in table.processes}
    with suppress(ChildProcessError):
        while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child := children.pop(found.si_pid, None):
                child.collect_status()
            else:
                os.waitpid(found.si_pid, 0)


def _notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.setblocking(False)
            abstract = address.startswith("@")
            connection.sendto(message.encode(), "\0" + address[1:] if abstract else address)
