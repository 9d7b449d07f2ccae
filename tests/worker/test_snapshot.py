"""A worker keeps running the release that it started with, whatever happens to that on disk."""

import compileall
import os
import shutil
import signal

import pytest

from tests.support.instance import ROOT
from tests.support.waiting import wait_for

APP = """
    import sys

    def handle(message):
        was_loaded = {"amqpmgr.jobs", "amqpmgr.client", "redis"} & set(sys.modules)
        import amqpmgr

        for name in amqpmgr.__all__:
            getattr(amqpmgr, name)
        with amqpmgr.Client(URL) as client:
            client.publish(message.queue + ".out", "sent")
        print(message.body.decode(), amqpmgr.__file__, sorted(was_loaded))
"""


def replace_with_broken_files(package):
    for path in [*package.rglob("*.py"), *package.rglob("*.lua")]:
        path.write_text("raise SystemExit('this is the next release')\n")
    compileall.compile_dir(package, quiet=1)


@pytest.mark.parametrize("upgrade", [shutil.rmtree, replace_with_broken_files])
@pytest.mark.parametrize("preload", ["no", "yes"])
def test_later_imports_come_from_the_same_release(
    mgr, broker, redis_server, queue, start_worker, upgrade, preload
):
    package = shutil.copytree(ROOT / "amqpmgr", mgr.folder / "site" / "amqpmgr")
    broker.declare(f"{queue}.out")
    store = f"[redis]\nport = {redis_server.port}\n[jobs]\nstore = redis\nprefix = {queue}"
    keys = f"preload = {preload}\nenvironment = PYTHONPATH={package.parent}\n{store}"
    start_worker(APP.replace("URL", repr(broker.url)), keys)
    upgrade(package)
    if preload == "yes":  # a worker that is forked after the upgrade
        os.kill(first := mgr.pids()["w:0"], signal.SIGKILL)
        wait_for(lambda: mgr.pids().get("w:0") not in (None, first))
    pids = mgr.pids()

    broker.publish(queue, ["plain"])
    assert wait_for(lambda: mgr.log("w:0")) == f"plain {package}/__init__.py []\n"
    broker.publish(queue, ["job"], headers={"amqpmgr-job": "j1"})  # loads the Redis store
    wait_for(lambda: [job["state"] for job in mgr.call("jobs list")["jobs"]] == ["SUCCESS"])
    assert (mgr.pids(), broker.ready(f"{queue}.out")) == (pids, 2)
