"""The commands that the socket offers. Each changes what is wanted, then waits for the outcome."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from amqpmgr import admin
from amqpmgr.config import kinds
from amqpmgr.config.formatting import effective_settings
from amqpmgr.config.kinds import MAX_PROCESSES
from amqpmgr.control.arguments import Arguments
from amqpmgr.control.logs import own_log
from amqpmgr.control.protocol import QUESTIONS, Json, Request
from amqpmgr.control.server import Caller
from amqpmgr.control.usage import UsageMeter
from amqpmgr.dispatcher.admin_executor import AdminExecutor
from amqpmgr.dispatcher.cron.scheduler import Scheduler
from amqpmgr.dispatcher.deploy.readiness import await_starts, failures
from amqpmgr.dispatcher.deploy.reload import Scope, reload
from amqpmgr.dispatcher.deploy.restart import Restart, Restarter
from amqpmgr.dispatcher.logs.events import MAX_EVENTS
from amqpmgr.dispatcher.logs.own_logs import NOTICE
from amqpmgr.dispatcher.logs.tails import Tails
from amqpmgr.dispatcher.status.describe import describe
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.scaling import add_running, pinned_size, scale
from amqpmgr.dispatcher.supervisor.selection import Selection, choose
from amqpmgr.dispatcher.supervisor.table import Table, has_stopped
from amqpmgr.util.errors import Error, UsageError, cause, suggest

_ERRANDS = (*admin.QUESTIONS, *admin.CHANGES)


class Node(Protocol):
    table: Table
    restarter: Restarter
    admin_executor: AdminExecutor
    scheduler: Scheduler
    is_closing: bool

    async def status(self, selection: Selection) -> Json: ...
    async def programs(self) -> Json: ...
    async def shut_down(self, by: str, keep_running: bool) -> None: ...


class Commands:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._table = node.table
        self._admin_executor = node.admin_executor
        self._meter = UsageMeter()
        self.tails = Tails(lambda text: node.table.config.redact(text))  # a reload replaces config
        self._known: dict[
            str, tuple[Callable[[Arguments, Caller], Awaitable[Json]], tuple[str, ...]]
        ] = {
            "status": (self._status, ("targets", "usage")),
            "programs": (self._programs, ()),
            "settings": (self._settings, ("program",)),
            "start": (self._start, ("targets",)),
            "stop": (self._stop, ("targets",)),
            "restart": (self._restart, ("targets", "batch", "waited")),
            "copy": (self._copy, ("targets", "each_pool")),
            "scale": (self._scale, ("program", "count")),
            "signal": (self._signal, ("targets", "signal")),
            "reload": (self._reload, ("dry_run", "only", "remove", "restart_all")),
            "logs": (self._logs, ("targets",)),
            "tail": (self._tail, ("targets", "own", "lines", "follower")),
            "events": (self._events, ("limit", "after")),
            "cron list": (self._cron_list, ()),
            "cron run": (self._cron_run, ("name",)),
            "shutdown": (self._shutdown, ("keep_running",)),
        }

    async def execute(self, request: Request, caller: Caller) -> Json:
        name = request.command
        if name in _ERRANDS:
            return await self._admin_executor.run(request, caller)
        if name not in self._known:
            hint = suggest(name, (*self._known, *_ERRANDS))
            raise UsageError(f"unknown command {name[:40]!r}{hint}")
        if self._node.is_closing and name not in (*QUESTIONS, "signal", "shutdown"):
            raise Error(f"cannot {name}: the daemon is shutting down")
        handler, known = self._known[name]
        return await handler(Arguments(request, known), caller)

    async def _status(self, arguments: Arguments, caller: Caller) -> Json:
        status = await self._node.status(choose(self._table, arguments.targets(["all"])))
        if arguments.flag("usage"):
            self._meter.add_to(status["processes"])
        return status

    async def _programs(self, arguments: Arguments, caller: Caller) -> Json:
        return await self._node.programs()

    async def _settings(self, arguments: Arguments, caller: Caller) -> Json:
        config, name = self._table.config, arguments.word("program")
        if name not in config.programs:
            raise _no_program(name, config.programs)
        settings = effective_settings(config.programs[name])
        return {"settings": [row | {"value": config.redact(row["value"])} for row in settings]}

    async def _start(self, arguments: Arguments, caller: Caller) -> Json:
        members = self._members("start", arguments.targets(), caller)
        idle = [member for member in members if not member.is_live or member.streak.quick]
        self._table.start(idle, caller.name)
        return self._result(members, failures("start", await await_starts(idle)))

    async def _stop(self, arguments: Arguments, caller: Caller) -> Json:
        targets = arguments.targets()
        processes, empty_pools, _ = choose(self._table, targets)
        draining = [process for process in processes if process.is_retired]
        for pool in empty_pools:
            if pool.is_autoscaled:  # it would grow again, unless it has a stopped process
                self._table.add_members(pool, 1)
        members = self._members("stop", targets, caller)
        await _stopped([*self._table.stop(members, caller.name), *draining])
        return self._result(members)

    async def _restart(self, arguments: Arguments, caller: Caller) -> Json:
        restart = Restart(caller.name, caller.progress, arguments.number("batch", 1))
        members = self._members("restart", arguments.targets(["all"]), caller)
        # In a fleet, a `stop` may have overtaken it while other nodes had their turn.
        asked_at = time.monotonic() - arguments.time("waited", 0)
        due = [member for member in members if member.wanted or member.stopped_at < asked_at]
        if stopped := len(members) - len(due):
            restart.notes.append(f"{stopped} were stopped meanwhile, and stay so")
        await self._node.restarter.run(due, restart)
        return self._result(members, restart.errors, restart.notes)

    async def _copy(self, arguments: Arguments, caller: Caller) -> Json:
        targets = arguments.targets()
        found, empty_pools, _ = choose(self._table, targets)
        pools = {self._table.processes[member] for member in self._table.members(found)}
        pools.update(pool for pool in empty_pools if pool.bounds)
        if not pools or (len(pools) > 1 and not arguments.flag("each_pool")):
            some = ", ".join(sorted(map(str, pools))[:5]) or "no process"
            raise Error(f"cannot copy {' '.join(targets)}: it means {some}; name one process")
        self._table.require_room((pool.program, pool.queues, 1) for pool in pools)
        self._note("copy", targets, caller)
        for pool in pools:
            self._table.pin(pool)
        ordered = sorted(pools, key=lambda pool: pool.serial)
        added = [new for pool in ordered for new in add_running(self._table, pool, 1, caller.name)]
        return self._result(added, failures("start", await await_starts(added)))

    async def _scale(self, arguments: Arguments, caller: Caller) -> Json:
        table, name, given = self._table, arguments.word("program"), arguments.word("count")
        try:
            count = (
                None if given.lower() == "auto" else kinds.checked_integer(given, 0, MAX_PROCESSES)
            )
        except ValueError as error:
            raise UsageError(f"cannot scale {name[:100]}: {error}") from None
        programs = table.config.programs
        names = [p.name for p in programs.values() if p.program_group == name]
        if not names and name not in programs:
            raise _no_program(name, programs)
        pools = (pool for program in names or [name] for pool in table.pools[program])
        sizes = {pool: pinned_size(pool, count) for pool in pools}
        table.require_room((p.program, p.queues, n - len(p.members)) for p, n in sizes.items())
        self._note(f"scale to {given}", [name], caller)
        for pool in sizes:
            table.pin(pool, count is not None)
        changes = [scale(table, pool, size, caller.name) for pool, size in sizes.items()]
        starts = await_starts(process for started, _ in changes for process in started)
        await _stopped(process for _, retired in changes for process in retired)
        members = [member for pool in sizes for member in pool.members.values()]
        result = self._result(members, failures("start", await starts))
        return result | {"total": sum(sizes.values())}

    async def _signal(self, arguments: Arguments, caller: Caller) -> Json:
        try:
            number = kinds.checked_signal(arguments.word("signal")[:40])
        except ValueError as error:
            raise UsageError(str(error)) from None
        targets = arguments.targets()
        running = {process: process.child for process in self._select(targets) if process.child}
        if not running:
            raise Error(f"cannot signal {' '.join(targets)}: no process is running")
        self._note(f"signal {number.name}", targets, caller)
        errors = []
        for process, child in running.items():
            try:
                child.send(number)
            except PermissionError as error:
                errors.append(f"cannot signal {process.name}: {cause(error)}")
        return self._result(running, errors)

    async def _reload(self, arguments: Arguments, caller: Caller) -> Json:
        scope = Scope(
            arguments.names("only"), arguments.names("remove"), arguments.flag("restart_all")
        )
        if scope.restart_all and (scope.only or scope.remove):
            raise UsageError("restart_all is for every program, so it takes no only or remove")
        return await reload(
            self._table, self._node.restarter, caller, scope, arguments.flag("dry_run")
        )

    async def _logs(self, arguments: Arguments, caller: Caller) -> Json:
        processes, empty_pools, _ = choose(self._table, arguments.targets())
        specs = [(p.name, p.child.record.logs if p.child else p.launch.logs) for p in processes]
        for pool in empty_pools:  # what its last process wrote is still worth reading
            launch = self._table.newest_launch(pool, pool.program.first_index)
            specs += [(launch.name, launch.logs)] * (launch.name not in dict(specs))
        logs = [
            {"name": name, "stream": stream, "file": spec.pattern}
            for name, streams in specs
            for stream, spec in zip(("stdout", "stderr"), streams, strict=False)
        ]
        return {"logs": logs}

    async def _tail(self, arguments: Arguments, caller: Caller) -> Json:
        if own := arguments.word("own", ""):
            writers = own_log(self._table.config.common, own)
        else:
            logs = (await self._logs(arguments, caller))["logs"]
            writers = [(log["name"], log["file"]) for log in logs]
        count, follower = arguments.number("lines", 0), arguments.word("follower", "")
        return {"lines": await self.tails.read(writers, 20 if count is None else count, follower)}

    async def _events(self, arguments: Arguments, caller: Caller) -> Json:
        limit, after = arguments.number("limit", 0), arguments.number("after", 0)
        events = self._table.events.recent(MAX_EVENTS if limit is None else limit, after or 0)
        return {"events": events}

    async def _cron_list(self, arguments: Arguments, caller: Caller) -> Json:
        return {"crons": await self._node.scheduler.described()}

    async def _cron_run(self, arguments: Arguments, caller: Caller) -> Json:
        return await self._node.scheduler.run_now(arguments.word("name"), caller.name)

    async def _shutdown(self, arguments: Arguments, caller: Caller) -> Json:
        await self._node.shut_down(caller.name, arguments.flag("keep_running"))
        left = sum(bool(process.child) for process in self._table.processes)
        return {"pid": os.getpid(), "left_running": left}

    def _select(self, targets: list[str]) -> list[Process]:
        return choose(self._table, targets).processes

    def _members(self, action: str, targets: list[str], caller: Caller) -> list[Process]:
        members = self._table.members(self._select(targets))
        self._note(action, targets, caller)
        return members

    def _note(self, action: str, targets: list[str], caller: Caller) -> None:
        self._table.events.emit("command", " ".join(targets)[:200], action, caller.name, NOTICE)

    def _result(
        self, processes: Iterable[Process], errors: Iterable[str] = (), notes: Iterable[str] = ()
    ) -> Json:
        if message := "\n".join(errors):
            raise Error(self._table.config.redact(message))
        described = [describe(member, self._table) for member in self._table.members(processes)]
        return {"processes": described, "notes": list(notes)}


def _no_program(name: str, known: Iterable[str]) -> Error:
    return Error(f"there is no program {name[:100]!r}{suggest(name, known)}")


async def _stopped(processes: Iterable[Process]) -> None:
    await asyncio.gather(*(process.until(has_stopped) for process in processes))
