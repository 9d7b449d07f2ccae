import json
import os
import random
import re
import signal
import subprocess

import pytest

from amqpmgr.config.loader import load
from amqpmgr.util import procfs
from tests.support.instance import SAMPLES, SLEEPER, is_alive
from tests.support.scripts import PRINTER, READY_AT_ONCE, SLOW_TO_STOP
from tests.support.waiting import wait_for

CONFIG = f"[consumer:a]\nnumprocs = 3\n{SLEEPER}"

either_exit = pytest.mark.parametrize("how", ["kill -9", "keep running"])


def end_daemon(mgr, how):
    if how == "kill -9":
        mgr.kill_daemon()
    else:
        assert "leaving" in mgr.cli("shutdown", "--keep-running").stdout


def rewrite_journal(mgr, change):
    path = mgr.state / "journal.jsonl"
    lines = [json.loads(entry) for entry in re.split("[\t\n]", path.read_text().strip())]
    path.write_text("".join(json.dumps(line) + "\n" for line in change(lines)))


@either_exit
def test_the_next_daemon_adopts_the_survivors_and_replaces_the_dead(mgr, how):
    mgr.start(CONFIG)
    before = mgr.pids()
    end_daemon(mgr, how)
    os.kill(before.pop("a:1"), signal.SIGKILL)
    mgr.start()
    after = mgr.settle(3)
    assert after.items() > before.items()
    assert mgr.read(mgr.process_file).count(f"_{mgr.status()['pid']} = ") == 3
    assert not mgr.read("process_manager.ini.rejected")
    os.kill(after["a:0"], signal.SIGKILL)
    wait_for(lambda: mgr.processes()["a:0"]["restarts"])
    mgr.settle(3)
    mgr.cli("shutdown")
    assert not mgr.marked()
    assert not list((mgr.state / "output").iterdir())


@either_exit
def test_what_an_operator_stopped_or_scaled_stays_so_until_a_full_shutdown(mgr, how):
    mgr.start(
        f"{CONFIG}[consumer:none]\n{SLEEPER}[consumer:once]\ncommand = true\nautorestart = no"
    )
    mgr.cli("scale", "a", 4)
    mgr.cli("scale", "none", 0)
    mgr.cli("stop", "a:1")
    before = mgr.states(), mgr.pids()
    for _ in range(2):
        end_daemon(mgr, how)
        mgr.start()
        assert (mgr.states(), mgr.pids()) == before
    mgr.cli("shutdown")
    mgr.start()
    assert list(mgr.pids()) == ["a:0", "a:1", "a:2", "none:0"]


@either_exit
def test_consumers_work_on_and_their_output_and_reports_are_picked_up(mgr, broker, queue, how):
    mgr.write("app.py", PRINTER)
    mgr.start(f"{broker.section}[consumer:w]\nqueueName = {queue}\nfunction = app:handle")
    pids = mgr.pids()
    end_daemon(mgr, how)
    broker.publish(queue, map(str, range(100)))
    wait_for(lambda: broker.ready(queue) == 0)
    mgr.start()
    broker.publish(queue, ["100"])
    wait_for(lambda: (mgr.processes()["w:0"]["stats"] or {}).get("handled") == 101)
    wait_for(lambda: mgr.log("w:0").split() == [str(number) for number in range(101)])
    assert mgr.pids() == pids


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_in_the_middle_of_starting_or_restarting_never_doubles_or_strands(mgr, seed):
    chance = random.Random(seed)
    mgr.script("child", READY_AT_ONCE)
    mgr.configure("[consumer:a]\nnumprocs = 60\ncommand = ./child")
    journal = mgr.state / "journal.jsonl"

    def kill_after(lines):
        wait_for(journal.exists)
        while journal.read_bytes().count(b"\n") < lines:
            pass
        mgr.kill_daemon()

    mgr.background("start")
    kill_after(chance.randint(2, 110))
    survivors = mgr.real_pids()
    mgr.start()
    assert survivors <= set(mgr.settle(60).values())
    lines = journal.read_bytes().count(b"\n")
    mgr.background("restart", "--batch", 7)
    kill_after(lines + chance.randint(2, 200))
    mgr.start()
    assert len(mgr.settle(60)) == 60


def test_wherever_the_journal_is_cut_the_next_start_has_every_process(mgr):
    mgr.start(f"{CONFIG}[consumer:b]\n{SLEEPER}")
    mgr.configure(f"{CONFIG.replace('3', '4')}[consumer:b]\n{SLEEPER}stopsignal = INT")
    mgr.cli("reload")
    mgr.cli("shutdown")
    saved = mgr.read("state/journal.jsonl")
    mgr.script("ready", READY_AT_ONCE)
    mgr.write("amqp.ini", mgr.read("amqp.ini").replace("sleep 600", "./ready"))
    for cut in [match.end() for match in re.finditer("[\t\n]", saved)][::3]:
        mgr.write("state/journal.jsonl", saved[:cut])
        mgr.start()
        assert len(mgr.pids()) == 5
        mgr.cli("shutdown")


def test_a_child_whose_pid_was_never_saved_is_found_by_its_fifo(mgr):
    mgr.script("child", "sleep 600 & setsid sleep 600 & exec sleep 600")
    mgr.start("[consumer:a]\ncommand = ./child")
    before = mgr.pids()
    mgr.kill_daemon()
    rewrite_journal(mgr, lambda lines: [x for x in lines if "child" not in x or not x[2]["pid"]])
    mgr.start()
    assert mgr.pids() == before


def test_of_a_half_replaced_pair_the_old_one_stays(mgr):
    mgr.script("child", READY_AT_ONCE)
    mgr.start("[consumer:a]\ncommand = ./child\nready = report")
    before = mgr.pids()
    mgr.script("child", "exec sleep 600")
    restart = mgr.background("restart")
    wait_for(lambda: len(mgr.real_pids()) == 2)
    mgr.kill_daemon()
    assert restart.wait() == 4
    mgr.start()
    assert mgr.settle(1) == before


def test_one_that_was_draining_is_signalled_once_and_still_killed_in_time(mgr):
    mgr.script("child", SLOW_TO_STOP.replace("stopping=1", "echo TERM >> heard"))
    mgr.start("[consumer:a]\ncommand = ./child\nstopwaitsecs = 4")
    (old,) = mgr.real_pids()
    mgr.background("restart")
    wait_for(lambda: mgr.read("heard"))
    (new,) = mgr.pids().values()
    mgr.kill_daemon()
    mgr.start()
    wait_for(lambda: not is_alive(old))
    assert (mgr.settle(1), mgr.read("heard")) == ({"a:0": new}, "TERM\n")


def test_a_shutdown_that_was_cut_short_still_returns_to_the_config(mgr):
    mgr.script("child", SLOW_TO_STOP)
    mgr.start("[consumer:a]\ncommand = ./child")
    mgr.cli("scale", "a", 2)
    old = mgr.real_pids()
    mgr.background("shutdown")
    wait_for(lambda: set(mgr.states().values()) == {"stopping"})
    mgr.kill_daemon()
    mgr.start()
    mgr.write("release", "")
    assert mgr.settle(1)["a:0"] not in old


def test_the_group_of_one_that_died_unwatched_is_cleared(mgr):
    mgr.script("child", "sleep 600 & echo $! >> helpers; exec sleep 600")
    mgr.start("[consumer:a]\ncommand = ./child")
    pid, helper = mgr.pids()["a:0"], int(wait_for(lambda: mgr.read("helpers")))
    mgr.kill_daemon()
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))
    mgr.start()
    wait_for(lambda: not is_alive(helper))


def test_a_config_that_changed_meanwhile_is_applied(mgr):
    mgr.start(f"{CONFIG}[consumer:gone]\n{SLEEPER}[consumer:changed]\n{SLEEPER}")
    before = mgr.pids()
    mgr.kill_daemon()
    mgr.start(f"{CONFIG.replace('3', '2')}[consumer:changed]\n{SLEEPER}environment = A=1")
    after = mgr.settle(3)
    assert [after["a:0"], after["a:1"]] == [before["a:0"], before["a:1"]]
    assert after["changed:0"] != before["changed:0"]


@pytest.mark.parametrize("after", ["a reboot", "the pid wrapped around"])
def test_a_recycled_pid_is_never_taken_for_ours(mgr, after):
    mgr.start(f"[consumer:a]\n{SLEEPER}")
    (pid,) = mgr.real_pids()
    mgr.kill_daemon()
    os.kill(pid, signal.SIGKILL)
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:

        def recycle(lines):
            for line in lines[1:]:
                if line[0] == "child":
                    line[2]["pid"] = stranger.pid
                    if after == "a reboot":  # when even the start time can recur
                        line[2]["started"] = procfs.stat(stranger.pid).started
                        lines[0]["boot"] = "an earlier one"
            return lines

        try:
            rewrite_journal(mgr, recycle)
            mgr.start()
            assert mgr.settle(1) != {"a:0": stranger.pid}
            mgr.cli("shutdown")
            assert stranger.poll() is None
        finally:
            stranger.kill()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.replace('"format": 1', '"format": 2'), "from a newer amqpmgr"),
        (lambda text: text.replace("\n", "\nnonsense\n", 1), "journal.jsonl:2 is damaged"),
        (lambda text: text + '["child","torn', None),
    ],
)
def test_saved_state_that_cannot_be_trusted_starts_nothing_twice(mgr, damage, cause):
    mgr.start(CONFIG)
    before = mgr.real_pids()
    mgr.kill_daemon()
    journal = mgr.state / "journal.jsonl"
    journal.write_text(damaged := damage(journal.read_text()))
    if cause:
        assert cause in mgr.start(code=1).stderr
        assert journal.read_text() == damaged
    else:
        mgr.start()
    assert mgr.real_pids() == before


def test_the_first_format_still_opens(mgr):
    mgr.configure(CONFIG)
    mgr.write("state/journal.jsonl", (SAMPLES / "journal-format-1.jsonl").read_text())
    mgr.start()
    assert mgr.states() == {"a:0": "running", "a:1": "stopped", "a:2": "running", "a:3": "running"}


def test_an_upgrade_leaves_the_fingerprints_of_running_consumers_alone(mgr):
    mgr.configure(
        "[consumer:a]\ndirectory = /srv\ncommand = run\n[consumer:b]\ndirectory = /srv\nqueueName = q\nfunction = m:f"
    )
    assert [launch.fingerprint for launch in load(str(mgr.config)).launches()] == [
        "ff5a496e14b9e6ab",
        "4dc91efa385682be",
    ]


def test_a_one_shot_that_ended_unwatched_is_not_run_again(mgr):
    mgr.start(f"[consumer:once]\n{SLEEPER}autorestart = no")
    (pid,) = mgr.real_pids()
    mgr.kill_daemon()
    assert "adopts the consumers" in mgr.cli("status", code=4).stderr
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"))
    mgr.start()
    assert mgr.states() == {"once:0": "exited"}


def test_children_that_a_full_disk_kept_out_of_the_journal_are_not_doubled(mgr):
    mgr.start(CONFIG)
    stale = mgr.read("state/journal.jsonl")
    mgr.cli("restart", "--batch", 3)
    mgr.kill_daemon()
    mgr.write("state/journal.jsonl", stale)
    mgr.start()
    mgr.settle(3)
    mgr.cli("shutdown")
    assert not mgr.marked()
