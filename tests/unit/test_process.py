"""The state machine of a process, driven through every state and event."""

from contextlib import ExitStack
from signal import SIGKILL, SIGTERM

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from amqpmgr.control.protocol import State
from amqpmgr.dispatcher.spawn.child import ExitInfo
from amqpmgr.dispatcher.supervisor.backoff import MAX_DELAY
from amqpmgr.dispatcher.supervisor.process import health
from amqpmgr.dispatcher.supervisor.table import has_stopped
from tests.unit.supervision import Supervised

COMMAND = "command = true\n"
WORKER = "function = app:handle\nqueueName = q\n"


class Driver(Supervised):
    """One process, with a method for each event. Each also runs whatever is then due."""

    def __init__(self, keys="", runs=COMMAND):
        super().__init__(f"[consumer:a]\n{runs}startsecs = 5\nstopwaitsecs = 10\n{keys}")
        (self.process,) = self.table.processes

    def wait(self, seconds=0.0):
        self.loop.advance(seconds)

    def start(self):
        self.table.start([self.process], "test")
        self.wait()

    def stop(self):
        self.table.stop([self.process], "test")
        self.wait()

    def drain(self):
        self.process.drain()
        self.wait()

    def exit(self, status):
        self.process.child.exit(status)
        self.wait()

    def say(self, text):
        self.report(self.process, text)
        self.wait()


@pytest.fixture
def drive():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Driver(*args, **options))


EVENTS = {
    "start": Driver.start,
    "stop": Driver.stop,
    "drain": Driver.drain,
    "crash": lambda driver: driver.exit(1),
    "exit": lambda driver: driver.exit(0),
    "ready": lambda driver: driver.say("ready"),
    "1s": lambda driver: driver.wait(1),
    "6s": lambda driver: driver.wait(6),
    "20s": lambda driver: driver.wait(20),
}
# The events that lead to each situation. In `queued`, the spawn is still to come.
PATHS = {
    "stopped": "",
    "queued": "",
    "starting": "start",
    "running": "start 6s",
    "stopping": "start 6s stop",
    "draining": "start 6s drain",
    "backoff": "start crash",
    "exited": "start 6s exit",
    "fatal": "start crash 1s crash",
}
# The state after each event. A + stands for one new child, and a - for an event that needs a child.
TRANSITIONS = """
          start      stop      drain      crash      exit       ready     6s        20s
stopped   starting+  stopped   stopped    -          -          -         stopped   stopped
queued    starting+  stopped   starting+  -          -          -         running+  running+
starting  starting   stopping  stopping   backoff    backoff    running   running   running
running   running    stopping  stopping   starting+  exited     running   running   running
stopping  stopping   stopping  stopping   stopped    stopped    stopping  stopping  stopped
draining  stopping   stopping  stopping   starting+  starting+  stopping  stopping  running+
backoff   starting+  stopped   backoff    -          -          -         running+  running+
exited    starting+  stopped   exited     -          -          -         exited    exited
fatal     starting+  stopped   fatal      -          -          -         fatal     fatal
"""


def transitions():
    events, *rows = map(str.split, TRANSITIONS.strip().splitlines())
    for before, *outcomes in rows:
        for event, after in zip(events, outcomes, strict=True):
            if after != "-":
                yield before, event, after


@pytest.mark.parametrize(("before", "event", "after"), list(transitions()))
def test_each_event_in_each_state(drive, before, event, after):
    driver = drive("autorestart = unexpected\nstartretries = 1")
    process, children = driver.process, driver.spawner.children
    for step in PATHS[before].split():
        EVENTS[step](driver)
    if before == "queued":
        process.start()
    assert process.state == {"queued": "starting", "draining": "stopping"}.get(before, before)
    was_wanted, count = process.wanted, len(children)

    EVENTS[event](driver)
    assert process.state + "+" * (len(children) - count) == after
    assert process.wanted == {"start": True, "stop": False}.get(event, was_wanted)


def test_a_child_is_signalled_once_and_killed_when_its_time_is_up(drive):
    driver = drive()
    driver.start()
    child, stopped = driver.process.child, driver.process.until(has_stopped)
    assert stopped.done()  # a live process is not waited for
    driver.stop()
    stopped = driver.process.until(has_stopped)
    driver.wait(9.9)
    driver.stop()
    assert (child.signals, stopped.done()) == ([SIGTERM], False)
    driver.wait(0.2)
    assert (child.signals, stopped.done()) == ([SIGTERM, SIGKILL], True)
    assert driver.events == ["started", "stopping", "killed", "stopped"]
    assert driver.process.last_exit[1] == -SIGKILL


def test_a_start_during_a_stop_waits_for_the_old_child(drive):
    driver = drive()
    for event in ("start", "stop", "start"):
        EVENTS[event](driver)
    assert (len(driver.spawner.children), driver.process.is_live) == (1, False)
    driver.exit(0)
    assert (len(driver.spawner.children), driver.process.restarts) == (2, 1)


def test_the_back_off_grows_and_a_steady_child_resets_it(drive):
    driver = drive()
    driver.start()

    def crash_and_time_the_retry():
        crashed_at = driver.loop.now
        driver.exit(1)
        assert health(driver.process) == ("crashing", "exit 1")
        driver.wait(min(timer.when() for timer in driver.loop.timers) - crashed_at + 1e-6)
        return driver.process.child.record.began - crashed_at

    delays = [crash_and_time_the_retry() for _ in range(12)]
    assert delays[0] <= 0.2 < delays[2] < MAX_DELAY / 2 <= delays[-1] <= MAX_DELAY
    assert driver.process.restarts == driver.table.counters.of("a")["crashes"] == 12
    driver.wait(6)
    assert (health(driver.process), driver.process.has_min_uptime) == (("ok", None), True)
    driver.exit(1)
    assert (driver.process.state, driver.process.has_min_uptime) == ("starting", False)


def test_a_shortened_back_off_ends_early_and_starts_one_child(drive):
    driver = drive()
    driver.spawner.error = "no such file"
    driver.start()
    driver.wait(600)
    assert health(driver.process) == ("crashing", "no such file")
    driver.spawner.error = None
    driver.process.shorten_backoff(0.001)
    driver.wait(0.001)
    assert driver.process.child
    driver.wait(60)
    assert (driver.process.state, driver.events.count("started")) == ("running", 1)


@pytest.mark.parametrize("keys", ["autorestart = false", "startretries = 0"])
def test_a_spawn_that_may_not_be_retried_is_fatal(drive, keys):
    driver = drive(keys)
    driver.spawner.error = "no such file"
    driver.start()
    assert (driver.process.state, driver.events, driver.loop.timers) == ("fatal", ["fatal"], [])


@pytest.mark.parametrize(
    ("ready", "after_report", "after_startsecs"),
    [("alive", "starting", "running"), ("report", "running", "starting")],
)
def test_ready_chooses_what_makes_it_running(drive, ready, after_report, after_startsecs):
    for event, state in (("ready", after_report), ("6s", after_startsecs)):
        driver = drive(f"ready = {ready}")
        driver.start()
        driver.say('stats {"handled": 1}')
        EVENTS[event](driver)
        assert driver.process.state == state


def test_reports_are_merged_counted_and_forgotten_with_their_child(drive):
    driver = drive()
    driver.start()
    for text in ('busy {"handled": 2}', 'stats {"handled": 5}'):
        driver.say(text)
    assert driver.process.report == ("busy", {"handled": 5})
    driver.say("idle")
    assert driver.process.report == ("idle", {"handled": 5})
    driver.wait(6)
    driver.exit(0)
    assert driver.process.report is None
    driver.say('busy {"handled": 1}')
    assert driver.table.counters.of("a")["handled"] == 6


def test_a_worker_that_was_stopped_before_its_first_report_is_signalled_again(drive):
    driver = drive(runs=WORKER)
    for event in ("start", "stop", "ready", "ready"):
        EVENTS[event](driver)
    assert driver.process.child.signals == [SIGTERM, SIGTERM]


@pytest.mark.parametrize(("kill_at", "state"), [(None, "running"), (103, "stopping")])
def test_an_adopted_child_goes_on_where_it_was(drive, kill_at, state):
    driver = drive("ready = report")
    child = driver.spawner.spawn(driver.process.launch, 1, None)
    child.is_adopted, child.record.kill_at = True, kill_at
    driver.wait(100)
    driver.process.wanted = True
    driver.process.adopt(child)
    driver.wait()
    assert (driver.process.state, child.signals) == (state, [])
    driver.say('stats {"handled": 7}')
    driver.say('stats {"handled": 8}')
    assert driver.table.counters.of("a")["handled"] == 1  # the last dispatcher counted the rest
    driver.wait(4)
    assert child.is_alive == (kill_at is None)


def test_nothing_happens_to_a_child_that_is_left_running(drive):
    driver = drive()
    driver.start()
    driver.stop()
    child = driver.process.child
    driver.process.leave_running()
    driver.wait(60)
    child.exit(0)
    assert (child.signals, driver.events) == ([SIGTERM], ["started", "stopping"])


@pytest.mark.parametrize(
    ("state", "status", "expected"),
    [(State.EXITED, 0, "ok"), (State.EXITED, 1, "crashing"), (State.FATAL, 0, "crashing")],
)
def test_a_restored_exit_is_as_healthy_as_it_was_until_it_is_stopped(
    drive, state, status, expected
):
    driver = drive()
    driver.process.wanted = True
    driver.process.restore_exit(state, ExitInfo(status, 0))
    assert (driver.process.state, health(driver.process)[0]) == (state, expected)
    driver.stop()
    assert health(driver.process) == ("ok", None)


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        ('{"subscribed": true}', ("ok", None)),
        ('{"subscribed": false, "trouble": "no broker"}', ("disconnected", "no broker")),
        ('{"held": "a full disk"}', ("held", "a full disk")),
    ],
)
def test_only_a_live_child_is_judged_by_its_reports(drive, stats, expected):
    driver = drive()
    driver.start()
    driver.say(f"ready {stats}")
    assert health(driver.process) == expected
    assert (driver.process.has_reported_ready, driver.process.has_reported_work) == (True, False)
    driver.stop()
    assert health(driver.process) == ("ok", None)


def test_a_drain_forgets_the_crashes_of_earlier_children(drive):
    driver = drive()
    for event in ("start", "crash", "1s"):
        EVENTS[event](driver)
    assert health(driver.process)[0] == "crashing"
    driver.drain()
    assert health(driver.process) == ("ok", None)


class AnyHistory(RuleBasedStateMachine):
    """What must hold after any sequence of events, under any restart policy."""

    driver = None

    @initialize(
        autorestart=st.sampled_from(["true", "false", "unexpected"]),
        retries=st.sampled_from(["unlimited", "0", "2"]),
    )
    def begin(self, autorestart, retries):
        self.driver = Driver(f"autorestart = {autorestart}\nstartretries = {retries}").__enter__()
        self.process = self.driver.process
        self.never_gives_up = (autorestart, retries) == ("true", "unlimited")
        self.driver.table.process_observers.append(self.observe)
        self.start()

    def snapshot(self):
        process = self.process
        flags = process.wanted, process.has_min_uptime, process.liveness.was_subscribed
        return process.state, process.pid, *flags

    def observe(self, _process):
        self.observed = self.snapshot()

    def teardown(self):
        if self.driver:
            self.driver.__exit__()

    # These leave the loop alone, so that the next event may come before a spawn that is due.
    @rule()
    def start(self):
        self.is_wanted = True
        self.driver.table.start([self.process], "test")

    @rule()
    def stop(self):
        self.is_wanted = False
        self.driver.table.stop([self.process], "test")

    @rule()
    def drain(self):
        self.process.drain()

    @rule()
    def shorten_backoff(self):
        self.process.shorten_backoff(0.01)

    @precondition(lambda self: self.process.child)
    @rule(status=st.sampled_from([0, 1, -SIGKILL, None]))
    def exit(self, status):
        self.process.child.exit(status)

    @precondition(lambda self: self.process.child)
    @rule(event=st.sampled_from(["ready", "busy", 'stats {"subscribed": true}']))
    def report(self, event):
        self.driver.report(self.process, event)

    @rule(seconds=st.sampled_from([0, 0.3, 6]), error=st.sampled_from([None, None, "no such file"]))
    def wait(self, seconds, error):
        self.driver.spawner.error = error
        self.driver.wait(seconds)

    @rule()
    def settle(self):
        """Left alone, it ends up as wanted, unless its policy lets it give up."""
        self.driver.spawner.error = None
        self.driver.wait(60)
        if not self.is_wanted:
            assert self.process.state == "stopped"
        elif self.never_gives_up:
            assert self.process.state == "running"
        else:
            assert self.process.state in ("running", "exited", "fatal")
        assert self.driver.loop.timers == []

    @invariant()
    def observers_such_as_the_journal_miss_no_change(self):
        assert self.observed == self.snapshot()

    @invariant()
    def only_its_own_child_is_alive(self):
        alive = [child for child in self.driver.spawner.children if child.is_alive]
        assert alive == ([self.process.child] if self.process.child else [])
        assert self.process.pid == (alive[0].record.pid if alive else None)

    @invariant()
    def the_state_fits_the_child_and_the_last_command(self):
        state, child = self.process.state, self.process.child
        assert self.process.wanted == self.is_wanted
        assert state == "starting" or bool(child) == (state in ("running", "stopping"))
        assert self.is_wanted or state in ("stopping", "stopped")
        if child:
            assert child.signals == ([SIGTERM] if state == "stopping" else [])


TestAnyHistory = AnyHistory.TestCase
TestAnyHistory.settings = settings(max_examples=80, stateful_step_count=30, derandomize=True)
