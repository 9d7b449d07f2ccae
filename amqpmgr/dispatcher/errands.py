"""Runs the commands that talk to a server, in threads, so that none can delay supervision."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from amqpmgr.admin import CHANGES, UNLOGGED
from amqpmgr.control.protocol import Request
from amqpmgr.control.server import Caller
from amqpmgr.dispatcher.own_logs import NOTICE
from amqpmgr.dispatcher.table import Table

if TYPE_CHECKING:
    from amqpmgr.admin.commands import Admin

_MOST_AT_ONCE = 16


class Errands:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._admin: Admin | None = None
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)

    async def run(self, request: Request, caller: Caller) -> dict[str, Any]:
        destinations = self._table.config.destinations
        is_about_owners = request.command.startswith("broker")
        processes = self._table.processes if is_about_owners else ()
        owners = {process.pid: process.name for process in processes if process.pid}

        def work() -> dict[str, Any]:
            from amqpmgr.admin.commands import Admin

            admin = self._admin
            if not admin or admin.destinations is not destinations:
                earlier, admin = admin, Admin(destinations)
                self._admin = admin
                if earlier:
                    earlier.close()
            return admin.run(request, owners)

        async with self._turns:
            result = await _in_thread(work)
        if request.command in CHANGES and request.command not in UNLOGGED:
            self._table.events.emit("command", request.command, result["done"], caller.name, NOTICE)
        return result


def _in_thread(work: Callable[[], dict[str, Any]]) -> "asyncio.Future[dict[str, Any]]":
    """Not asyncio's executor, whose threads would hold up our exit."""
    outcome: Future[dict[str, Any]] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="errand", daemon=True).start()
    return asyncio.wrap_future(outcome)
