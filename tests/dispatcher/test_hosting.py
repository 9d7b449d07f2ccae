"""Where it runs: as root for other users, under limits, in a container, and under systemd."""

import pwd
import shutil
import signal
import socket

import psutil
import pytest

from tests.support.instance import ROOT, SLEEPER, needs_root
from tests.support.waiting import wait_for

AS_PID_1 = ["unshare", "--pid", "--fork", "--mount-proc"]


@needs_root
def test_a_process_runs_as_its_user_and_can_still_report_and_log(mgr):
    user = pwd.getpwnam("www-data")
    mgr.script(
        "child",
        """
        echo "$HOME $USER $(id -u) $(id -G)" > /dev/stdout
        echo "$AMQPMGR_ID ready" 1<> "$AMQPMGR_PIPE"
        exec sleep 600
    """,
    )
    mgr.write("group", f"www-data:x:{user.pw_gid}:\nextra:x:4242:www-data\n")
    with_group = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'mount --bind {mgr.folder}/group /etc/group && exec "$@"',
        "-",
    ]
    mgr.start(
        "[consumer:a]\ncommand = ./child\nuser = www-data\nready = report",
        prefix=with_group,
        umask=0o077,
    )
    assert mgr.states() == {"a:0": "running"}
    assert (
        wait_for(lambda: mgr.log("a:0"))
        == f"{user.pw_dir} www-data {user.pw_uid} {user.pw_gid} 4242\n"
    )


def test_a_low_soft_limit_is_raised_for_the_daemon_alone(mgr):
    mgr.start(
        f"[consumer:a]\nnumprocs = 500\n{SLEEPER}redirect_stderr = no",
        prefix=["prlimit", "--nofile=1024:4096"],
    )
    pids = mgr.settle(500)
    assert {psutil.Process(pid).rlimit(psutil.RLIMIT_NOFILE) for pid in pids.values()} == {
        (1024, 4096)
    }
    assert "hard limit is 4096" in mgr.cli("scale", "a", 2000, code=1).stderr
    mgr.cli("restart", "--batch", 500)
    mgr.cli("shutdown")
    assert not mgr.marked()


def test_a_low_hard_limit_is_said_before_anything_starts(mgr):
    limited = ["prlimit", "--nofile=1024:1024"]
    error = mgr.start(f"[consumer:a]\nnumprocs = 500\n{SLEEPER}", prefix=limited, code=1).stderr
    assert "need 1200 open files, but the hard limit is 1024" in error
    assert error == mgr.cli("check", prefix=limited, code=1).stderr
    assert not mgr.real_pids()


@needs_root
def test_as_pid_1_it_reaps_orphans_logs_to_stdout_and_drains_on_sigterm(mgr):
    mgr.script(
        "child",
        """
        for n in 1 2 3; do (setsid sleep 0.1 &); done
        trap 'echo drained; exit 0' TERM
        sleep 0.3; touch orphaned
        while :; do sleep 0.05; done
    """,
    )
    mgr.configure("[consumer:a]\ncommand = ./child\nlogfile = /dev/stdout\nstopasgroup = no")
    container = mgr.background("start", "--foreground", prefix=AS_PID_1)
    wait_for((mgr.folder / "orphaned").exists)
    assert mgr.status()["pid"] == 1
    (daemon,) = psutil.Process(container.pid).children()
    wait_for(lambda: len(daemon.children()) == 1)
    mgr.cli("restart")
    daemon.send_signal(signal.SIGTERM)
    output, _ = container.communicate()
    assert container.returncode == 0
    assert (output.count("drained\n"), output.count("stopped: exit 0")) == (2, 2)


@pytest.mark.parametrize("prefix", [[], pytest.param(AS_PID_1, marks=needs_root)])
def test_it_can_be_told_to_exit_when_a_program_is_fatal(mgr, prefix):
    config = f"[consumer:a]\n{SLEEPER}[consumer:b]\ncommand = false\nstartretries = 1"
    mgr.configure(config, common="exit_on_fatal = yes")
    assert "giving up" in mgr.cli("start", "--foreground", prefix=prefix, code=1).stdout
    assert not mgr.marked()


@needs_root
def test_the_containers_config_runs_as_pid_1(mgr, broker):
    shutil.copytree(ROOT / "packaging/docker/app", mgr.folder, dirs_exist_ok=True)
    mgr.write("amqp.ini", mgr.read("amqp.ini").replace("host = 0.0.0.0", "port = 0"))
    mgr.environment["AMQP_URL"] = f"amqp://guest:guest@127.0.0.1:{broker.port}"
    container = mgr.background("start", "--foreground", prefix=AS_PID_1)
    wait_for(lambda: broker.consumers("hello") == 2)
    mgr.cli("publish", "hello", "there")
    assert "received there\n" in iter(container.stdout.readline, "")


def test_the_commands_of_the_systemd_units(mgr):
    def command(unit, key):
        text = (ROOT / "packaging/systemd" / unit).read_text()
        *_, line = (line for line in text.splitlines() if line.startswith(f"{key}="))
        words = line.partition("=")[2].lstrip("-").split()
        assert words[:3] == ["/opt/amqpmgr/bin/amqpmgr", "-c", "/etc/amqpmgr/amqp.ini"]
        return words[3:]

    mgr.configure(f"[consumer:a]\n{SLEEPER}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(mgr.folder / "notify"))
        systemd.settimeout(30)
        mgr.environment["NOTIFY_SOCKET"] = address
        seen = []
        for unit in ("amqpmgr.service", "amqpmgr-consumers.service"):
            daemon = mgr.background(*command("amqpmgr.service", "ExecStart"))
            assert systemd.recv(100) == b"READY=1"
            mgr.cli(*command("amqpmgr.service", "ExecReload"))
            seen.append(mgr.settle(1)["a:0"])
            assert "NOTIFY_SOCKET" not in psutil.Process(seen[-1]).environ()
            mgr.cli(*command(unit, "ExecStop"))
            assert (daemon.wait(), systemd.recv(100)) == (0, b"STOPPING=1")
    assert seen[0] == seen[1]
    assert not mgr.marked()
