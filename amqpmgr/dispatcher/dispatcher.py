"""Puts the parts of a running dispatcher together, and takes them apart again."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from amqpmgr.comm.inbox import Inbox
from amqpmgr.comm.listeners import server_listener
from amqpmgr.config.ini import LineError
from amqpmgr.config.locations import process_file_lock
from amqpmgr.config.model import Config
from amqpmgr.control.protocol import Request, State
from amqpmgr.control.server import Caller, ControlServer
from amqpmgr.control.web_files import STARTED_BY_VARIABLE
from amqpmgr.dispatcher.admin_executor import AdminExecutor
from amqpmgr.dispatcher.alerts.alerts import Alerts
from amqpmgr.dispatcher.alerts.conditions import Conditions
from amqpmgr.dispatcher.autoscale.autoscaler import Autoscaler
from amqpmgr.dispatcher.check.supervisord import refuse_live_supervisord, supervisord_warnings
from amqpmgr.dispatcher.commands import Commands
from amqpmgr.dispatcher.control_loop import ControlLoop
from amqpmgr.dispatcher.cron.scheduler import Scheduler
from amqpmgr.dispatcher.deploy.plan import plan
from amqpmgr.dispatcher.deploy.readiness import await_starts, failures
from amqpmgr.dispatcher.deploy.recycling import Recycler
from amqpmgr.dispatcher.deploy.reload import apply_plan
from amqpmgr.dispatcher.deploy.replacements import Replacements
from amqpmgr.dispatcher.deploy.restart import Restart, Restarter
from amqpmgr.dispatcher.fleet.membership import Membership, execute_alone
from amqpmgr.dispatcher.fleet.state import FleetState
from amqpmgr.dispatcher.job_reaper import JobReaper
from amqpmgr.dispatcher.journal import Journal
from amqpmgr.dispatcher.logs.events import Events
from amqpmgr.dispatcher.logs.log_files import Logs
from amqpmgr.dispatcher.logs.own_logs import NOTICE, OwnLogs
from amqpmgr.dispatcher.monitor.declaring import Declaring
from amqpmgr.dispatcher.monitor.queue_monitor import QueueMonitor
from amqpmgr.dispatcher.monitor.queue_watcher import QueueWatcher, TubeWatcher, Watchers
from amqpmgr.dispatcher.monitor.upkeep import Upkeep
from amqpmgr.dispatcher.spawn.accounts import socket_gid
from amqpmgr.dispatcher.spawn.environment import ChildEnvironment
from amqpmgr.dispatcher.spawn.limits import (
    OpenFileLimit,
    descriptors_needed,
    require_descriptors,
)
from amqpmgr.dispatcher.spawn.spawner import Spawner
from amqpmgr.dispatcher.state_dir import StateDir
from amqpmgr.dispatcher.status.describe import describe_program, status
from amqpmgr.dispatcher.status.problems import TRY_CHECK, Problem
from amqpmgr.dispatcher.supervisor import adoption
from amqpmgr.dispatcher.supervisor.process import Process
from amqpmgr.dispatcher.supervisor.process_file_sync import apply_edit, note_rejected, row_of
from amqpmgr.dispatcher.supervisor.selection import Selection
from amqpmgr.dispatcher.supervisor.table import Table, has_stopped
from amqpmgr.dispatcher.web_process import WebProcess
from amqpmgr.handlers.merge import Edit
from amqpmgr.handlers.process_file import ProcessFile
from amqpmgr.handlers.write_queue import WriteQueue
from amqpmgr.transports.address import Address
from amqpmgr.util import files
from amqpmgr.util.errors import AlreadyRunningError, Error

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, config: Config, cleanup: ExitStack, in_foreground: bool) -> None:
        """Takes every file that it needs, or raises Error. It starts no process yet."""
        common = config.common
        self._first_config = config
        self._cleanup = cleanup
        self._tasks: set[asyncio.Task[Any]] = set()
        self._repairs: list[Callable[[], None]] = []  # most put back a file that was deleted
        self._started_by = os.environ.pop(STARTED_BY_VARIABLE, None)
        self.is_closing = False
        self.exit_code = 0
        self.finished = asyncio.Event()
        require_descriptors(descriptors_needed(config.launches()))
        refuse_live_supervisord(config)
        self._state = self._take_state_dir(config)
        self._logs = self._open_logs(config, in_foreground)
        with common.using("pidfile", common.pidfile):
            files.refuse_unless_pid_file(common.pidfile)
            self._lock(common.pidfile)
        with common.using("unix", common.unix):
            mode = common.socket_mode or (0o660 if common.socket_group else 0o600)
            self._server = ControlServer(common.unix, mode, socket_gid(common))
            cleanup.callback(self._server.close)
        self._journal = Journal(self._state.journal)
        cleanup.callback(self._journal.close)
        inbox = Inbox()
        environment = self._open_reports(config, inbox)
        limit = OpenFileLimit(config.supervisord.minfds if config.supervisord else 0)
        spawner = Spawner(self._state.fifos, environment, self._journal, self._logs, limit)
        events = Events(self._state.events, self._logs, self._redact)
        self._watchers = Watchers(QueueWatcher(config.destinations), TubeWatcher(config.beanstalk))
        for watcher in self._watchers:
            cleanup.callback(watcher.stop)
        self.table = Table(config, spawner, inbox, events, Declaring(self._watchers.amqp))
        cleanup.callback(self.table.preloading.close)
        self._open_process_file(config)
        self.web = WebProcess(config, limit)
        self._membership = None
        if config.fleet.name:
            self._membership = Membership(self.table, self._execute_here)
        self._add_policies()
        self._commands = Commands(self)

    def _add_policies(self) -> None:
        table, membership = self.table, self._membership
        fleet = membership.fleet if membership else FleetState()
        self.monitor = QueueMonitor(table, self._watchers, fleet)
        self.restarter = Restarter(table, self.monitor)
        self._replacements = Replacements(table, self.restarter, self.in_background)
        upkeep = Upkeep(table, self.monitor.management, self._state.expiry_marker)
        self._cleanup.callback(upkeep.close)
        nodes = membership.nodes if membership else None
        conditions = Conditions(table, self.monitor, upkeep, nodes)
        self._cleanup.callback(conditions.close)
        self._control_loop = ControlLoop(
            table,
            self.monitor,
            Autoscaler(table, self.restarter, fleet),
            self._replacements,
            conditions,
            Alerts(table, self._journal, self.in_background),
        )
        self.admin_executor = AdminExecutor(table, self.monitor)
        self.scheduler = Scheduler(table, self.admin_executor, self._watchers, self._journal, fleet)
        self._job_reaper = JobReaper(table, self.admin_executor)

    def start(self) -> Coroutine[Any, Any, Restart]:
        """Adopts what survived and starts the rest. The result waits for those first starts."""
        table, config = self.table, self.table.config
        adoption.keep_saved(table, self._journal)
        with config.common.using("state_dir", self._state.journal):
            saved = self._journal.read()
            table.events.emit(
                "daemon", "amqpmgr", f"started as pid {os.getpid()}", self._started_by, NOTICE
            )
            dead = adoption.restore(table, saved)
            self._control_loop.alerts.restore(saved)
            self.scheduler.restore(saved)
            self._journal.open()
        for warning in config.warnings:
            log.warning("%s", warning)
        if config.common.exit_on_fatal:
            table.process_observers.append(self._exit_if_fatal)
        for broker in config.brokers:
            self._watchers.of(broker).start()
        outcome = Restart("the config", notes=list(supervisord_warnings(config)))
        if adopted := sum(bool(process.child) for process in table.processes):
            outcome.notes.append(f"adopted {adopted} running from the last daemon")
        applied = apply_plan(
            table, self.restarter, config, plan(table.all_pools(), config), outcome
        )
        dead = table.members(dead)
        table.start(dead, None)
        starts = await_starts(dead)
        self._server.serve(self._execute)
        self._repairs += self._journal.repair, lambda: self._server.repair(self._execute)
        self._repairs.append(self._commands.tails.close_unused)
        if self._membership:
            self.in_background(self._membership.run())
        self.in_background(self._look_after())
        self.in_background(self._control_loop.run(lambda: self.is_closing, self._are_reports_lost))
        if config.amqp.management_url:
            self.in_background(self.monitor.management.run())
        self.in_background(self.scheduler.run(lambda: self.is_closing))
        self.in_background(self._job_reaper.run())
        self.in_background(self.web.keep_running())

        async def finish() -> Restart:
            await applied
            await table.declaring.mismatches()  # `status` lists them
            outcome.errors += failures("start", await starts)
            return outcome

        return finish()

    async def status(self, selection: Selection) -> dict[str, Any]:
        config, queue = self.table.config, self._write_queue
        url, web_troubles = self.web.announcement()
        problems = [Problem(trouble + TRY_CHECK) for trouble in self._troubles() if trouble]
        warnings = list(map(Problem, web_troubles))
        if nodes := self._membership and self._membership.nodes:
            problems += (Problem(text, "fleet") for text in nodes.problems())
            texts = (*(nodes.losses() or {}).values(), *nodes.warnings())
            warnings += (Problem(text, "fleet") for text in texts)
        return await status(self.table, self._control_loop, selection, problems, warnings) | {
            "write_queue": {
                "class": config.handler.back_end,
                "trouble": queue.trouble,
                "carried": queue.carried,
                "bypassed": queue.bypassed,
            },
            "web": url,
            "fleet": config.fleet.name or None,
            "shutting_down": self.is_closing,
            "last_event": self.table.events.last_id,
        }

    async def programs(self) -> dict[str, Any]:
        """The part of `status` that is cheap enough to ask for all day."""
        programs = self.table.config.programs.values()
        return {"programs": [describe_program(p, self.table, self._control_loop) for p in programs]}

    async def shut_down(self, by: str, keep_running: bool) -> None:
        table = self.table
        if keep_running:
            try:
                self._journal.repair()
            except OSError:
                raise Error(f"cannot leave consumers running: {self._journal.trouble}") from None
        was_closing, self.is_closing = self.is_closing, True
        text = "shutdown, leaving consumers running" if keep_running else "shutdown"
        table.events.emit("command", "amqpmgr", text, by, NOTICE)
        table.cancel_starts()
        if keep_running:
            self.finished.set()
        elif not was_closing:
            # With the pools gone from the journal, the next start follows the config alone.
            table.remove_pools(table.all_pools(), by)
            await asyncio.gather(*(process.until(has_stopped) for process in list(table.processes)))
            self.finished.set()
        await self.finished.wait()

    async def close(self) -> None:
        await self._server.finish_answers()
        if self._membership:
            await self._membership.leave()
        await self.web.stop()
        for process in self.table.processes:
            process.leave_running()
        self.table.events.emit("daemon", "amqpmgr", "exiting", level=NOTICE)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        """For work that no client waits for, so its failure goes to the log."""

        async def logged() -> None:
            try:
                await work
            except Error as error:
                self.table.events.emit("failed", "amqpmgr", str(error), level=logging.ERROR)

        task = asyncio.create_task(logged())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _execute(self, request: Request, caller: Caller) -> Any:
        if self._membership:
            return await self._membership.execute(request, caller)
        node = self.table.config.common.node
        return await execute_alone(node, self._execute_here, request, caller)

    async def _execute_here(self, request: Request, caller: Caller) -> Any:
        return await self._commands.execute(request, caller)

    def _redact(self, text: str) -> str:
        """By the config that is in force, since a reload may bring new secrets."""
        return (self.table.config if hasattr(self, "table") else self._first_config).redact(text)

    def _lock(self, path: str) -> None:
        self._repairs.append(self._cleanup.enter_context(files.PidLock(path)).repair)

    def _take_state_dir(self, config: Config) -> StateDir:
        state = StateDir(config.common.state_dir)
        with config.common.using("state_dir", state.path):
            state.create()
            self._repairs.append(state.repair)
            try:
                self._lock(state.lock)
            except files.LockHeldError as error:
                raise AlreadyRunningError(f"cannot use {state.path}: {error}") from None
            state.point_to(config.path, config.common.unix)
            self._instance = state.instance_id()
        return state

    def _open_logs(self, config: Config, in_foreground: bool) -> Logs:
        logs = Logs()
        self._cleanup.callback(logs.flush)
        own = OwnLogs(config.common, logs, self._redact, echo=in_foreground)
        for key, destination in (("access_log", own.access), ("error_log", own.error)):
            with config.common.using(key, destination.spec.pattern):
                destination.probe()
        own.install()
        return logs

    def _open_reports(self, config: Config, inbox: Inbox) -> ChildEnvironment:
        address = self._address(config, config.communication.back_end, "reports")
        environment = ChildEnvironment(config, self._state, address, inbox)
        self._cleanup.callback(environment.close)
        self._repairs.append(environment.repair)
        environment.prepare_for(os.geteuid())
        self._reports = address and server_listener(address, inbox.take_signed)
        if self._reports:
            self._reports.start()
            self._cleanup.callback(self._reports.stop)
        return environment

    def _open_process_file(self, config: Config) -> None:
        path = os.path.realpath(config.common.process_file)
        with config.common.using("process_file", path):
            # Two daemons on one file would each take the other's writes for edits.
            self._lock(process_file_lock(path))
            self._process_file = ProcessFile(
                path,
                self._state.process_file_copy,
                self._apply_edit,
                partial(note_rejected, self.table),
            )
        self._cleanup.callback(self._process_file.close)
        address = self._address(config, config.handler.back_end, "changes")
        queue = self._write_queue = WriteQueue(address, self._process_file.change)
        self._cleanup.callback(queue.close)
        self.table.process_observers.append(lambda p: queue.put(p.serial, row_of(p)))

    def _address(self, config: Config, back_end: str, purpose: str) -> Address | None:
        server = config.server(back_end)
        return Address(server, f"amqpmgr.{self._instance}.{purpose}") if server else None

    def _apply_edit(self, edit: Edit) -> list[int]:
        if self.is_closing:
            raise LineError(0, "the daemon is shutting down")
        return apply_edit(self.table, edit)

    def _troubles(self) -> Iterator[str | None]:
        yield from (self._process_file.trouble, self._journal.trouble, *self._logs.troubles)
        yield from (self._job_reaper.trouble, *self.scheduler.troubles)
        if trouble := self._write_queue.trouble:
            yield f"write queue: {trouble}; the process file is written directly"
        if self._reports and self._reports.error:
            yield f"reports: {self._reports.error}; they come by the pipe instead"

    def _are_reports_lost(self) -> bool:
        """Workers that still reach the server would seem silent."""
        return bool(self._reports and self._reports.error)

    def _exit_if_fatal(self, process: Process) -> None:
        is_member = self.table.member(process.lineage) is process
        if process.state == State.FATAL and is_member and not self.exit_code:
            self.exit_code = 1
            self.in_background(self.shut_down(f"exit_on_fatal, for {process.name}", False))

    async def _look_after(self) -> None:
        recycler = Recycler(self.table, self._replacements)
        while not self.is_closing:
            for repair in self._repairs:
                with suppress(OSError, Error):  # it is tried again
                    repair()
            recycler.check()
            await asyncio.sleep(recycler.interval)
