"""The daemon runs under libfaketime, which moves its wall clock and leaves the monotonic one."""

import glob
import os
import signal

import pytest

from tests.support.instance import SLEEPER
from tests.support.scripts import SLOW_TO_STOP
from tests.support.waiting import wait_for


@pytest.fixture
def set_clock(mgr):
    (library,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    faked = {
        "LD_PRELOAD": library,
        "FAKETIME_TIMESTAMP_FILE": str(mgr.folder / "clock"),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }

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
