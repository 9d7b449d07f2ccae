import shutil
import subprocess
import sys

import psutil

from tests.support.instance import AMQPMGR, SAMPLES
from tests.support.waiting import wait_for

SHOP = """
    import os
    from celery import Celery

    app = Celery("shop", broker=os.environ["TEST_BROKER"])

    @app.task
    def greet(name):
        print("hello {} {APP_ENV} {SUPERVISOR_PROCESS_NAME}".format(name, **os.environ))
"""
OWN_STATE = "\n[common]\nstate_dir = state\n[web]\nenabled = no\n"


def test_real_celery_workers_run_from_a_supervisor_file(mgr, broker):
    sample = (SAMPLES / "supervisor/celery.conf").read_text()
    smaller = sample.replace("--concurrency=10", "--concurrency=1").replace(
        "numprocs=3", "numprocs=2"
    )
    mgr.config = mgr.write("celery.conf", smaller + OWN_STATE)
    mgr.error_log_file = mgr.folder / "log/supervisord.log"
    mgr.write("shop.py", SHOP)
    (mgr.folder / "venv").symlink_to(sys.prefix)
    mgr.environment |= {"HOME": str(mgr.folder), "TEST_BROKER": f"amqp://127.0.0.1:{broker.port}"}
    mgr.cli("check")
    mgr.start()
    assert list(mgr.pids()) == [
        f"node1-celery-worker:{name}" for name in ("crontab-worker", "worker-0", "worker-1")
    ]
    wait_for(
        lambda: (broker.consumers("q1"), broker.consumers("node1-crontab")) == (2, 1), timeout=90
    )
    send = "import shop; shop.greet.apply_async(['world'], queue='q1')"
    assert mgr.run([sys.executable, "-c", send], cwd=mgr.folder).returncode == 0
    wait_for(lambda: "hello world production worker-" in mgr.read("log/worker.log"))
    mgr.cli("stop", "node1-celery-worker:*")
    assert [event["text"].rpartition(": ")[2] for event in mgr.events("stopped")] == ["exit 0"] * 3
    assert [process.pid for process in mgr.marked()] == [mgr.status()["pid"]]


def test_it_takes_over_the_same_file_once_supervisord_has_gone(mgr):
    mgr.config = mgr.write(
        "supervisord.conf",
        "[supervisord]\npidfile=%(here)s/pid\nlogfile=%(here)s/log\nchildlogdir=%(here)s\nminfds=777\n"
        f"[program:a]\ncommand=sleep 600\nstopwaitsecs=0\n{OWN_STATE}",
    )
    supervisord = shutil.which("supervisord", path=AMQPMGR.rpartition("/")[0])
    with subprocess.Popen([supervisord, "-n", "-s", "-c", mgr.config], env=mgr.environment) as old:
        try:
            wait_for(lambda: "spawned" in mgr.read("log"))
            assert f"supervisord is running as pid {old.pid}" in mgr.start(code=1).stderr
            assert f"supervisord is running as pid {old.pid}" in str(mgr.check()["warnings"])
            assert int(mgr.read("pid")) == old.pid
            start = mgr.background("start", prefix=["prlimit", "--nofile=512:4096"])
            assert "for supervisord" in start.stderr.readline()
        finally:
            old.terminate()
    assert start.wait() == 0
    child = psutil.Process(mgr.pids()["a"])
    assert int(mgr.read("pid")) == mgr.status()["pid"]
    assert child.rlimit(psutil.RLIMIT_NOFILE) == (777, 4096)
    assert {k: v for k, v in child.environ().items() if k.startswith("SUPERVISOR_")} == {
        "SUPERVISOR_ENABLED": "1",
        "SUPERVISOR_GROUP_NAME": "a",
        "SUPERVISOR_PROCESS_NAME": "a",
    }
    assert (mgr.folder / "a.err.log").exists()
    assert "already running" in mgr.start().stdout
    mgr.cli("copy", "a")
    assert list(mgr.pids()) == ["a", "a:a_1"]
