"""The daemon runs under libfaketime, which moves its wall clock and leaves the monotonic one."""

import glob
import os
import signal
import time
from contextlib import closing

import pytest

from amqpmgr.config.jobs import StoreAddress
from amqpmgr.jobs.stores.base import open_store
from tests.support.instance import SLEEPER
from tests.support.scripts import NAPPER, SLOW_TO_STOP
from tests.support.waiting import wait_for


def faked_by(clock_file):
    (library,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    return {
        "LD_PRELOAD": library,
        "FAKETIME_TIMESTAMP_FILE": str(clock_file),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # with it, threads that wait for the GIL spin
    }


@pytest.fixture
def set_clock(mgr):
    faked = faked_by(mgr.folder / "clock")

    def set_clock(time, config=None, common=""):
        mgr.write("clock", time)
        if config:
            config = f"[defaults]\nenvironment = LD_PRELOAD=\n{config}"
            mgr.start(config, common, env=mgr.environment | faked)

    return set_clock


def test_no_timer_notices_the_clock_going_back(mgr, set_clock):
    mgr.script("slow", SLOW_TO_STOP)
    set_clock(
        "+0",
        f"""
        [consumer:flapper]
        command = true
        [consumer:slow]
        command = ./slow
        stopwaitsecs = 2
        [consumer:steady]
        {SLEEPER}
        """,
    )
    stop = mgr.background("stop", "slow")
    wait_for(lambda: mgr.events("stopping"))
    set_clock("-1h")
    restarts = mgr.processes()["flapper:0"]["restarts"]
    assert stop.wait() == 0
    wait_for(lambda: mgr.processes()["flapper:0"]["restarts"] > restarts + 1)
    assert 0 < mgr.processes()["steady:0"]["uptime"] < 600
    os.kill(mgr.pids()["steady:0"], signal.SIGKILL)
    wait_for(lambda: mgr.processes()["steady:0"]["restarts"])
    with open(mgr.process_file, "a") as file:
        file.write("x = -,steady\n")
    wait_for(lambda: "steady:1" in mgr.pids())
    events = mgr.call("events")["events"]
    assert events[0]["time"] - events[-1]["time"] > 3000  # the clock really did move


def test_logs_follow_their_date_patterns_across_midnight(mgr, set_clock):
    mgr.script("child", "while :; do echo tick; sleep 0.05; done")
    set_clock(
        "2030-12-31 23:59:59",
        "[consumer:mail]\ncommand = ./child\nlogfile = log/%y%m%d.out",
        "access_log = log/%Y-%m/access_%d.log\nerror_log = log/error_%Y.log",
    )
    set_clock("2031-01-01 00:00:01")
    mgr.cli("signal", "KILL", "mail")
    wait_for(lambda: "tick" in mgr.read("log/310101.out") and mgr.read("log/error_2031.log"))
    assert "tick" in mgr.read("log/301231.out")
    assert "started as pid" in mgr.read("log/2030-12/access_31.log")
    assert "signal SIGKILL" in mgr.read("log/2031-01/access_01.log")
    assert "killed by SIGKILL" in mgr.read("log/error_2031.log")


def cron_of(mgr):
    (cron,) = mgr.call("cron list")["crons"]
    return cron


@pytest.fixture
def ticks(broker, queue):
    """Gives a function that lists the tick of every run so far, in order."""
    broker.declare(queue)
    seen = []

    def so_far():
        seen.extend(int(sent.message_id.split("-")[2]) for sent, _ in broker.take(queue))
        return seen

    return so_far


def every(interval, broker, queue):
    return f"{broker.section}[cron:c]\nevery = {interval}\nqueue = {queue}\noverlap = yes\n"


@pytest.mark.parametrize(
    ("jump", "is_restarted"), [("+365d", False), ("+365d", True), ("+2h", False)]
)
def test_cron_resumes_when_a_jump_ahead_is_corrected(
    mgr, set_clock, broker, queue, ticks, jump, is_restarted
):
    set_clock("+0", every(1, broker, queue))
    wait_for(ticks)
    set_clock(jump)
    wait_for(lambda: sum(tick > time.time() + 3600 for tick in ticks()) >= 2)
    if is_restarted:
        mgr.cli("shutdown")
    corrected_at = time.time()
    set_clock("+0", every(1, broker, queue) if is_restarted else None)
    wait_for(lambda: sum(corrected_at < tick < time.time() for tick in ticks()) >= 2)
    assert max(cron_of(mgr)["last_run"], cron_of(mgr)["next_run"]) < time.time() + 2


def test_a_small_step_back_repeats_no_run(mgr, set_clock, broker, queue, ticks):
    set_clock("+4", every(1, broker, queue))
    wait_for(lambda: len(ticks()) >= 4)
    set_clock("+0")
    count = len(ticks())
    wait_for(lambda: len(ticks()) >= count + 3)
    assert ticks() == sorted(set(ticks()))


def test_a_jump_back_that_is_corrected_repeats_no_run(mgr, set_clock, broker, queue, ticks):
    set_clock("2030-06-01 11:59:00", every("1h", broker, queue))
    wait_for(lambda: cron_of(mgr)["next_run"])
    set_clock("2030-06-01 12:00:01")
    noon = wait_for(lambda: cron_of(mgr)["last_run"] and ticks())[0]
    set_clock("2029-06-01 11:30:00")
    wait_for(lambda: cron_of(mgr)["next_run"] < noon)
    set_clock("2030-06-01 12:00:09")
    assert (cron_of(mgr)["next_run"], ticks()) == (noon + 3600, [noon])


def test_a_job_that_ran_a_day_early_also_runs_on_time(mgr, set_clock, broker, queue):
    mgr.write("app.py", NAPPER)
    consumer = f"[consumer:w]\nqueueName = {queue}\nfunction = app:handle"
    consumer += "\n[jobs]\nkeep = 3650d"  # the worker dates its records by the real clock
    set_clock("2030-06-01 11:30:00", f"{every('1h', broker, queue)}body = 0\n{consumer}")
    first = cron_of(mgr)["next_run"]
    set_clock("2030-06-02 12:00:01")
    wait_for(lambda: cron_of(mgr)["last_state"] == "SUCCESS")
    set_clock("2030-06-01 11:30:09")
    wait_for(lambda: cron_of(mgr)["next_run"] == first)
    set_clock("2030-06-02 12:00:00")
    wait_for(lambda: mgr.log("w:0").count("ended") == 2)


@pytest.mark.parametrize("jump", ["+365d", "+2h"])
def test_a_fleet_resumes_its_cron_after_a_jump_ahead(mgr, new_instance, broker, queue, ticks, jump):
    config = f"{every(1, broker, queue)}[fleet]\nname = {queue}\nsecret = {'s' * 32}"
    faked = faked_by(mgr.write("clock", "+0"))
    leader, follower = new_instance(), new_instance()
    for name, node in (("a", leader), ("b", follower)):
        node.start(config, f"node = {name}", env=node.environment | faked)
    wait_for(lambda: cron_of(follower)["last_run"])
    mgr.write("clock", jump)
    wait_for(lambda: cron_of(follower)["last_run"] > time.time() + 3600)
    mgr.write("clock", "+0")
    wait_for(lambda: cron_of(follower)["next_run"] < time.time() + 2)
    leader.cli("shutdown")
    left_at = time.time()
    wait_for(lambda: any(left_at < tick < time.time() for tick in ticks()))


def test_a_jump_ahead_deletes_no_record(mgr, set_clock, broker, queue):
    mgr.write("app.py", NAPPER)
    consumer = f"[consumer:w]\nqueueName = {queue}\nfunction = app:handle\nrecord = yes"
    set_clock("+0", f"{broker.section}{consumer}")
    job_id = mgr.call("publish", queue=queue, body="0")["id"]
    wait_for(lambda: mgr.call("jobs list", state="SUCCESS")["jobs"])
    set_clock("+365d")
    with closing(open_store(StoreAddress(str(mgr.state / "jobs/jobs.sqlite")))) as store:
        # Once the job reaper has found the second of these, it has ended a round since the jump.
        for orphan in ("first", "second"):
            store.put(orphan, {"name": "n", "state": "STARTED", "updated": time.time()}, {})
            wait_for(lambda: ("n", "STARTED") not in store.totals() or not store.get([job_id]))
        assert store.get([job_id])
