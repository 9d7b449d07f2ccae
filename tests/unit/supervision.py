"""A real process table on a fake clock and a fake spawner, so that nothing runs and nobody waits."""

import asyncio
import atexit
import itertools
import signal
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from amqpmgr.comm.router import ReportRouter
from amqpmgr.config.loader import load
from amqpmgr.dispatcher.spawn.child import ChildRecord, ExitInfo
from amqpmgr.dispatcher.supervisor.table import Table
from amqpmgr.util.errors import Error

_FOLDER = tempfile.TemporaryDirectory()  # one for all configs, since default paths depend on it
atexit.register(_FOLDER.cleanup)


@cache
def config_of(text):
    path = Path(_FOLDER.name, "amqp.ini")
    path.write_text(f"[common]\nstate_dir = state\n{text}")
    return load(str(path))


@dataclass(eq=False)
class FakeTimer:
    loop: "FakeLoop"
    due: float
    callback: partial

    def when(self):
        return self.due

    def cancel(self):
        if self in self.loop.timers:
            self.loop.timers.remove(self)


class FakeLoop(asyncio.AbstractEventLoop):
    """An event loop whose time passes only in `advance`. An error in a callback fails the test."""

    def __init__(self):
        self.now = 0.0
        self.timers = []

    def time(self):
        return self.now

    def get_debug(self):
        return False

    def create_future(self):
        return asyncio.Future(loop=self)

    def call_soon(self, callback, *args, context=None):
        return self.call_later(0, callback, *args)

    def call_later(self, delay, callback, *args, context=None):
        self.timers.append(FakeTimer(self, self.now + max(delay, 0), partial(callback, *args)))
        return self.timers[-1]

    def advance(self, seconds=0.0):
        end = self.now + seconds
        while due := [timer for timer in self.timers if timer.due <= end]:
            timer = min(due, key=FakeTimer.when)
            timer.cancel()
            self.now = timer.due
            timer.callback()
        self.now = end


class FakeChild:
    """Ignores every signal but SIGKILL, and otherwise ends when the test calls `exit`."""

    def __init__(self, loop, launch, pid):
        self._loop = loop
        self.record = ChildRecord(
            key=str(pid),
            process=0,
            secret=f"id{pid}",
            uid=0,
            fingerprint=launch.fingerprint,
            began=loop.now,
            pid=pid,
            stop_wait=launch.program.stopwaitsecs,
        )
        self.is_adopted = False
        self.is_alive = True
        self.signals = []

    @property
    def uptime(self):
        return self._loop.now - self.record.began

    def watch(self, on_end):
        self._on_end = on_end

    def exit(self, status):
        if self.is_alive:
            self.is_alive, self.status = False, status
            self._on_end()

    def ask_to_stop(self):
        if self.record.kill_at is None:
            self.record.kill_at = self._loop.now + self.record.stop_wait
            self.send_stop_signal()
        return self.record.kill_at - self._loop.now

    def send_stop_signal(self):
        self.signals.append(signal.SIGTERM)

    def kill(self):
        self.signals.append(signal.SIGKILL)
        self._loop.call_soon(self.exit, -signal.SIGKILL)

    def survivors(self):
        return []

    def leave_running(self):
        self._on_end = lambda: None


class FakeSpawner:
    def __init__(self, loop):
        self._loop = loop
        self._pids = itertools.count(100)
        self.children = []
        self.error = None  # set it to make every spawn fail

    def spawn(self, launch, serial, server):
        if self.error:
            raise Error(self.error)
        self.children.append(FakeChild(self._loop, launch, next(self._pids)))
        return self.children[-1]

    def reap(self, child):
        return ExitInfo(child.status, child.uptime)


class Supervised:
    """The pools of a config, with every process stopped. Use it in a `with` block."""

    def __init__(self, text):
        self.config = config_of(text)
        self.loop = FakeLoop()
        self.spawner = FakeSpawner(self.loop)
        self.events = []  # the kind of each
        events = SimpleNamespace(emit=lambda kind, *_: self.events.append(kind))
        context = SimpleNamespace(config=self.config, events=events)
        self.table = Table(context, self.spawner, ReportRouter())
        for program in self.config.programs.values():
            for queues in program.pools:
                pool = self.table.add_pool(program, queues, program.numprocs)
                pool.bounds = program.bounds
                self.table.add_members(pool, program.numprocs)
        self._patch = mock.patch("asyncio.get_running_loop", return_value=self.loop)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()

    def report(self, process, text):
        self.table.report_router.take_line(f"{process.child.record.secret} {text}".encode())
