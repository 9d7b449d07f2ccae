import os
import signal

from tests.support.instance import SLEEPER
from tests.support.scripts import READY_AT_ONCE, SLOW_TO_STOP
from tests.support.waiting import wait_for


def program(name, *lines):
    return "\n".join((f"[consumer:{name}]", "command = ./child", *lines, ""))


def start(mgr, config):
    mgr.script("child", READY_AT_ONCE)
    mgr.start(config)
    return mgr.pids()


def test_a_new_count_adds_or_removes_only_that_many(mgr):
    first_ten = start(mgr, program("a", "numprocs = 10"))
    mgr.configure(program("a", "numprocs = 20"))
    assert mgr.cli("reload").stdout == "scale a: 10 -> 20\n"
    assert mgr.settle(20).items() > first_ten.items()
    mgr.configure(program("a", "numprocs = 10"))
    mgr.cli("update")
    assert mgr.settle(10) == first_ten


def test_the_plan_is_the_difference_and_a_dry_run_only_prints_it(mgr):
    names = ("changed", "gone", "moved", "same", "tuned")
    before = start(mgr, "".join(program(name, "queueName = q") for name in names))
    mgr.configure(
        program("added", "queueName = q")
        + program("changed", "queueName = q", "environment = A=1")
        + program("moved", "queueName = q,r")
        + program("same", "queueName = q")
        + program("tuned", "queueName = q", "stopsignal = INT", "logfile = out")
    )
    plan = [
        "add added on q: start 1",
        "restart changed: 1 to replace (environment)",
        "restart moved: 1 to replace (queueName)",
        "update tuned in place (stopsignal, stdout_logfile)",
        "remove gone: stop 1",
    ]
    assert mgr.cli("reload", "--dry-run").stdout.splitlines() == plan
    assert mgr.pids() == before
    assert mgr.cli("reload").stdout.splitlines()[:5] == plan
    after = mgr.settle(5)
    assert {name for name in after if after[name] == before.get(name)} == {"same:0", "tuned:0"}
    assert mgr.file_lines()[after["moved:0"]] == "q+r,moved"
    assert "to load new code, use: amqpmgr restart" in mgr.cli("reload").stdout
    mgr.cli("stop", "tuned")
    assert mgr.events("stopped")[-1]["text"].endswith("SIGINT")


def test_a_broken_config_changes_nothing(mgr):
    before = start(mgr, program("a") + program("b"))
    mgr.configure(program("a", "numprocs = 3", "qso = 1"))
    assert "amqp.ini:7: unknown key qso" in mgr.cli("reload", code=2).stderr
    os.kill(mgr.status()["pid"], signal.SIGHUP)
    wait_for(lambda: "unknown key qso" in mgr.error_log())
    assert mgr.pids() == before
    mgr.configure(program("a", "numprocs = 3"))
    os.kill(mgr.status()["pid"], signal.SIGHUP)
    wait_for(lambda: list(mgr.pids()) == ["a:0", "a:1", "a:2"])


def test_after_a_failed_roll_the_old_settings_serve_on_until_a_good_reload(mgr):
    before = start(mgr, program("a", "numprocs = 2"))
    mgr.configure("[consumer:a]\nnumprocs = 2\ncommand = ./absent")
    assert (
        "./absent: no such file or directory (command, amqp.ini:6)"
        in mgr.cli("reload", code=1).stderr
    )
    assert mgr.settle(2) == before
    os.kill(before["a:0"], signal.SIGKILL)
    wait_for(lambda: mgr.processes()["a:0"]["restarts"])
    survivors = mgr.settle(2)
    assert "2 to replace" in mgr.cli("reload", "--dry-run").stdout
    mgr.configure(program("a", "numprocs = 2"))
    mgr.cli("reload")
    assert mgr.settle(2) == survivors


def test_an_operators_choices_last_until_the_count_changes(mgr):
    start(mgr, program("a", "numprocs = 2") + program("b"))
    mgr.cli("scale", "a", 4)
    mgr.cli("stop", "a:1", "b")
    mgr.configure(program("a", "numprocs = 2", "qos = 5") + program("b", "numprocs = 2"))
    mgr.cli("reload")
    assert list(mgr.settle(3)) == ["a:0", "a:2", "a:3"]
    assert mgr.states()["b:1"] == "stopped"
    mgr.configure(program("a", "numprocs = 3", "qos = 5"))
    mgr.cli("reload")
    assert mgr.states() == {"a:0": "running", "a:1": "stopped", "a:2": "running"}


def test_a_failing_program_starts_at_once_when_its_config_is_mended(mgr):
    mgr.start("[consumer:a]\ncommand = false\nstartretries = 0", code=1)
    mgr.configure(f"[consumer:a]\n{SLEEPER}")
    mgr.cli("reload")
    mgr.settle(1)


def test_a_setting_that_needs_a_new_daemon_is_named(mgr):
    before = start(mgr, program("a"))
    mgr.configure(program("a") + "[redis]\npassword = hunter2", common="level = ERROR")
    output = mgr.cli("reload").stdout
    assert "only a new daemon applies [common] level, [redis] password" in output
    assert "hunter2" not in output
    assert mgr.pids() == before


def test_without_overlap_a_name_is_not_used_while_its_last_holder_drains(mgr):
    mgr.script("child", SLOW_TO_STOP)
    mgr.start(program("a", "overlap = no"))
    old = mgr.real_pids()
    mgr.background("scale", "a", 0)
    wait_for(lambda: mgr.events("stopping"))
    back = mgr.background("scale", "a", 1)
    wait_for(lambda: len(mgr.status()["processes"]) == 2)
    assert mgr.real_pids() == old
    mgr.write("release", "")
    assert back.wait() == 0
    mgr.settle(1)


def test_going_back_in_the_middle_of_a_reload_leaves_none_of_the_bad_version(mgr):
    good = program("a", "numprocs = 2", "ready = report")
    before = start(mgr, good)
    mgr.script("gated", f"until [ -e go ]; do sleep 0.05; done\n{READY_AT_ONCE}")
    mgr.configure(good.replace("./child", "./gated"))
    first = mgr.background("reload")
    wait_for(lambda: len(mgr.real_pids()) == 3)
    mgr.configure(good)
    mgr.cli("reload")
    mgr.write("go", "")
    first.wait()
    assert mgr.settle(2) == before


def test_a_renamed_program_without_overlap_waits_for_its_old_self(mgr):
    mgr.script("child", SLOW_TO_STOP)
    mgr.start("[program:old]\ncommand = ./child")
    old = mgr.real_pids()
    mgr.configure("[program:new]\ncommand = ./child")
    reload = mgr.background("reload")
    wait_for(lambda: mgr.states() == {"new": "starting", "old": "stopping"})
    assert mgr.real_pids() == old
    mgr.write("release", "")
    assert reload.wait() == 0
    assert list(mgr.settle(1)) == ["new"]
