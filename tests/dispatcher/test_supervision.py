import os
import re
import signal

import psutil
import pytest

from tests.support.instance import SLEEPER, is_alive
from tests.support.scripts import SLOW_TO_STOP, yii
from tests.support.waiting import wait_for


def delays(mgr):
    texts = " ".join(event["text"] for event in mgr.events("exited"))
    return [float(delay) for delay in re.findall(r"next try in ([\d.]+) s", texts)]


def test_a_killed_process_is_replaced_under_its_name(mgr):
    mgr.start(f"[consumer:mail]\nnumprocs = 2\n{SLEEPER}")
    before = mgr.pids()
    os.kill(before["mail:0"], signal.SIGKILL)
    wait_for(lambda: mgr.processes()["mail:0"]["restarts"] == 1)
    after = mgr.settle(2)
    assert after["mail:0"] != before["mail:0"]
    assert after["mail:1"] == before["mail:1"]
    assert "starting another: killed by SIGKILL" in mgr.error_log()


def test_consumers_that_exit_while_the_broker_is_away_all_come_back(mgr, proxy, broker, queue):
    mgr.script("polite", 'php "$@" > /dev/null 2>&1; exit 0')
    proxy.cut()
    mgr.start(
        f"""
        [defaults]
        queueName = {queue}
        numprocs = 2
        {yii(proxy.port)}
        [consumer:crashing]
        [consumer:polite]
        command = ./polite {{script}} {{request}} {{queueName}} {{qos}}
        """,
        code=1,
    )
    wait_for(lambda: all(process["restarts"] >= 3 for process in mgr.processes().values()))
    proxy.restore()
    wait_for(lambda: broker.consumers(queue) == 4, timeout=60)
    wait_for(lambda: not mgr.status()["problems"], timeout=60)
    assert not mgr.events("fatal")


def test_a_consumer_that_keeps_exiting_cleanly_is_restarted_for_ever(mgr):
    mgr.start("[consumer:mail]\ncommand = true")
    wait_for(lambda: mgr.processes()["mail:0"]["restarts"] >= 7)
    assert max(delays(mgr)) < 1
    mgr.cli("status")


def test_a_crash_loop_backs_off_and_shows_its_last_output(mgr):
    mgr.script("child", "echo 'no database' >&2; [ -e mended ] && exec sleep 600; exit 255")
    error = mgr.start("[consumer:mail]\ncommand = ./child\nstartsecs = 0", code=1).stderr
    assert error == "error: cannot start mail:0: exit 255\n  | no database\n"
    wait_for(lambda: len(delays(mgr)) >= 4)
    assert delays(mgr)[3] >= 0.8
    assert mgr.cli("status", code=3).stdout.startswith(
        "! mail: 1 of 1 failing, exit 255\n  | no database\n  try: amqpmgr logs mail\n"
    )
    process = mgr.processes()["mail:0"]
    assert (process["health"], process["reason"]) == ("crashing", "exit 255")
    mgr.write("mended", "")
    wait_for(lambda: mgr.processes()["mail:0"]["health"] == "ok")


def test_giving_up_and_one_shot_programs(mgr):
    mgr.start(
        """
        [consumer:broken]
        command = false
        startretries = 1
        [consumer:once]
        command = true
        autorestart = unexpected
        [consumer:later]
        command = sleep 600
        autostart = no
        [consumer:absent]
        command = /absent/yii
        autorestart = no
        """,
        code=1,
    )
    expected = {"absent:0": "fatal", "broken:0": "fatal", "later:0": "stopped", "once:0": "exited"}
    wait_for(lambda: mgr.states() == expected)
    assert [problem.partition("\n")[0] for problem in mgr.status()["problems"]] == [
        "absent: 1 of 1 failing, /absent/yii: no such file or directory (command, amqp.ini:15)",
        "broken: 1 of 1 failing, exit 1",
    ]
    mgr.cli("start", "later")
    assert mgr.states()["later:0"] == "running"


@pytest.mark.parametrize("end", ["stop", "crash", "shutdown"])
def test_nothing_of_a_process_group_is_left(mgr, end):
    mgr.script("child", "(trap '' TERM; exec sleep 600) & echo $! >> grandchildren; exec sleep 600")
    mgr.start("[consumer:mail]\ncommand = ./child\nstopwaitsecs = 300ms")
    grandchild = int(wait_for(lambda: mgr.read("grandchildren")))
    if end == "crash":
        os.kill(mgr.pids()["mail:0"], signal.SIGKILL)
    else:
        mgr.cli(*{"stop": ["stop", "mail"], "shutdown": ["shutdown"]}[end])
    wait_for(lambda: not is_alive(grandchild))


@pytest.mark.parametrize(
    ("as_group", "expected"), [("yes", "helper\nleader\n"), ("no", "leader\n")]
)
def test_who_gets_the_stop_signal(mgr, as_group, expected):
    mgr.script(
        "child",
        """
        (trap "echo helper >> heard; exit" USR1; touch helping; while :; do sleep 0.05; done) &
        trap "[ $1 = yes ] && wait; echo leader >> heard; exit" USR1
        while :; do sleep 0.05; done
        """,
    )
    mgr.start(
        f"[consumer]\ncommand = ./child {as_group}\nstopsignal = USR1\nstopasgroup = {as_group}"
    )
    wait_for(lambda: (mgr.folder / "helping").exists())
    mgr.cli("stop", "all")
    assert mgr.read("heard") == expected


def test_a_process_that_will_not_stop_is_killed_and_that_is_logged(mgr):
    mgr.script("child", SLOW_TO_STOP)
    mgr.start("[consumer:mail]\ncommand = ./child\nstopwaitsecs = 300ms")
    mgr.cli("stop", "mail")
    assert not mgr.real_pids()
    assert "gets SIGKILL" in mgr.error_log()


def test_a_suspended_process_still_stops_gracefully(mgr):
    mgr.start(f"[consumer:mail]\n{SLEEPER}")
    mgr.cli("signal", "STOP", "mail")
    wait_for(lambda: psutil.Process(mgr.pids()["mail:0"]).status() == psutil.STATUS_STOPPED)
    mgr.cli("stop", "mail")
    assert mgr.events("stopped")[0]["text"].endswith("killed by SIGTERM")


def test_one_slow_stop_holds_up_nothing_else(mgr):
    mgr.script("child", SLOW_TO_STOP)
    mgr.start(f"[consumer:slow]\ncommand = ./child\nnumprocs = 3\n[consumer:other]\n{SLEEPER}")
    before = mgr.pids()
    waiting = [mgr.background("stop", "slow:0"), mgr.background("restart", "slow:1")]
    wait_for(lambda: len(mgr.events("stopping")) == 2)
    waiting.append(mgr.background("restart", "slow:2"))
    wait_for(lambda: len(mgr.events("stopping")) == 3)
    mgr.cli("restart", "other")
    mgr.cli("copy", "other")
    assert f"; slow:0 is stopping, pid {before['slow:0']}" in mgr.read(mgr.process_file)
    assert [command.poll() for command in waiting] == [None] * 3
    mgr.write("release", "")
    assert [command.wait() for command in waiting] == [0] * 3
    assert not set(mgr.settle(4).values()) & set(before.values())


def test_starting_one_that_is_still_stopping_waits_for_it(mgr):
    mgr.script("child", SLOW_TO_STOP)
    mgr.start("[consumer:slow]\ncommand = ./child")
    (old,) = mgr.real_pids()
    mgr.background("stop", "slow")
    wait_for(lambda: mgr.states() == {"slow:0": "stopping"})
    start = mgr.background("start", "slow")
    wait_for(lambda: len(mgr.events("command")) == 2)
    assert mgr.real_pids() == {old}
    mgr.write("release", "")
    assert start.wait() == 0
    assert mgr.settle(1) != {"slow:0": old}


def test_the_lowest_priority_starts_first_and_stops_last(mgr):
    mgr.script("child", SLOW_TO_STOP)
    mgr.start(f"[consumer:a]\ncommand = ./child\n[consumer:z]\npriority = 1\n{SLEEPER}")
    assert [event["subject"] for event in mgr.events("started")] == ["z:0", "a:0"]
    shutdown = mgr.background("shutdown")
    wait_for(lambda: mgr.states() == {"a:0": "stopping", "z:0": "running"})
    assert "shutting down" in mgr.cli("start", "all", code=1).stderr
    assert "still shutting down" in mgr.cli("start", code=1).stderr
    mgr.write("release", "")
    assert shutdown.wait() == 0
    assert not mgr.marked()


def test_a_child_inherits_nothing_that_is_the_daemons_own(mgr):
    mgr.configure(f"[consumer:a]\n{SLEEPER}[consumer:b]\numask = 077\n{SLEEPER}")
    setup = "umask 027; ulimit -Sn 512; trap '' HUP INT QUIT CHLD TTOU; exec \"$@\""
    mgr.start(prefix=["bash", "-c", setup, "-"])
    for name, umask in (("a:0", "0027"), ("b:0", "0077")):
        child = psutil.Process(mgr.pids()[name])
        with open(f"/proc/{child.pid}/status") as file:
            fields = dict(line.split(":\t", 1) for line in file.read().splitlines())
        ordinary = 2**31 - 1  # glibc keeps the two above for itself, and make leaves one ignored
        assert [int(fields[name], 16) & ordinary for name in ("SigIgn", "SigBlk")] == [0, 0]
        assert fields["Umask"] == umask
        assert child.num_fds() == 3
        assert child.cwd() == str(mgr.folder)
        assert child.rlimit(psutil.RLIMIT_NOFILE)[0] == 512
        assert child.rlimit(psutil.RLIMIT_CORE) == psutil.Process().rlimit(psutil.RLIMIT_CORE)
