import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest

from amqpmgr.config.program import Program
from amqpmgr.worker import pause
from tests.support.scripts import NAPPER
from tests.support.waiting import freeze, wait_for

# The kernel frees a lock when its holder dies, so the locks show who really runs.
COUNTED = """
    import fcntl

    @task({options})
    def work(number):
        for slot in range(3):
            with open(f"slot{{slot}}", "w") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                time.sleep(0.1)
                return note("ran", number, slot)
        note("exceeded")
"""


@pytest.mark.parametrize("of", ["task", "program"])
def test_twelve_workers_some_killed_never_exceed_three(mgr, start_tasks, either_store, of):
    limit = "max_concurrent=3"
    keys = f"numprocs = 12\npreload = yes\nretries = 99\n{limit if of == 'program' else ''}"
    tasks = start_tasks(COUNTED.format(options=limit if of == "task" else ""), keys, either_store)
    handles, chance = [tasks.work.delay(number) for number in range(90)], random.Random(1)
    for done in range(5, 70, 5):
        wait_for(lambda done=done: mgr.read("notes").count("ran") >= done)
        with suppress(ProcessLookupError):
            os.kill(chance.choice(list(mgr.pids().values())), signal.SIGKILL)
    for handle in handles:
        handle.get(60)
    assert "exceeded" not in mgr.read("notes")
    assert " 2\n" in mgr.read("notes")


@pytest.mark.parametrize("of", ["task", "program"])
def test_a_rate_holds_across_workers_and_spends_no_retry(mgr, start_tasks, either_store, of):
    option = "rate_limit='5/s'" if of == "task" else ""
    source = f"@task({option})\ndef now(): return time.monotonic()"
    keys = f"numprocs = 3\nretries = 0\n{'rate_limit = 5/s' if of == 'program' else ''}"
    tasks = start_tasks(source, keys, either_store)
    began = time.monotonic()
    starts = sorted(handle.get(60) for handle in [tasks.now.delay() for _ in range(12)])
    assert all(start - began >= number * 0.2 for number, start in enumerate(starts))
    assert {job["attempts"] for job in mgr.call("jobs list")["jobs"]} == {1}


def test_a_task_that_waits_holds_up_no_other(mgr, start_tasks):
    source = "@task(max_concurrent=1)\ndef slow(): hold()\n@task\ndef quick(): return 1"
    tasks = start_tasks(source, "numprocs = 2\nretries = 0")
    handles = [tasks.slow.delay() for _ in range(10)]
    assert tasks.quick.delay().get(30) == 1
    assert [handle.state for handle in handles].count("STARTED") == 1
    mgr.write("release", "")
    assert [handle.get(60) for handle in handles] == [None] * 10


@pytest.mark.parametrize("work", ["hold()", "sum(range(10**12))"], ids=["plain", "keeps the GIL"])
def test_one_that_cannot_renew_its_lease_ends_its_job(mgr, start_tasks, own_redis, work):
    source = f"""
        @task(max_concurrent=1, retries=1)
        def slow():
            note("began")
            try:
                os.path.exists("release") or {work}
            finally:
                note("ended")
    """
    tasks = start_tasks(source, sections=own_redis.sections)
    before, handle = mgr.pids(), tasks.slow.delay()
    wait_for(lambda: mgr.read("notes"))
    freeze(own_redis)
    wait_for(lambda: "ended" in mgr.read("notes") or mgr.pids() != before)
    mgr.write("release", "")
    own_redis.send_signal(signal.SIGCONT)
    assert handle.get(60) is None
    assert mgr.read("notes").count("began") == 2


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("min_free_memory = 99999G", "less than min_free_memory"),
        ("min_free_disk = 99999G", "has less than min_free_disk"),
        ("require_mount = /proc, /etc", "/etc is not mounted"),
    ],
)
def test_a_guarded_worker_says_why_and_the_pool_does_not_grow(
    mgr, start_worker, broker, queue, key, reason
):
    broker.declare(queue)
    broker.publish(queue, ["0"] * 99)
    start_worker(NAPPER, f"{key}\nmaxprocs = 5\ntarget_wait = 100")
    wait_for(lambda: any("take no messages" in e["text"] for e in mgr.events("not_scaled")))
    assert reason in mgr.cli("status", code=3).stdout
    assert (broker.ready(queue), len(mgr.processes())) == (99, 1)


def test_a_busy_worker_hands_back_what_it_prefetched(mgr, start_worker, broker, queue):
    (link := mgr.folder / "volume").symlink_to("/proc")
    start_worker(NAPPER, "require_mount = volume\nqos = 10\nstall_timeout = 1")
    before = mgr.pids()
    broker.publish(queue, ["hold", *"0000"])
    wait_for(lambda: "began" in mgr.log("w:0") and broker.ready(queue) == 0)
    link.unlink()
    wait_for(lambda: broker.ready(queue) == 4)
    mgr.write("release", "")
    wait_for(lambda: "ended" in mgr.log("w:0"))
    link.symlink_to("/proc")
    wait_for(lambda: mgr.log("w:0").count("ended") == 5 and not mgr.status()["problems"])
    assert (mgr.log("w:0").count("began"), mgr.pids()) == (5, before)


def test_a_hung_mount_counts_as_missing(monkeypatch):
    monkeypatch.setattr(pause, "_HUNG_AFTER", 0.05)
    monkeypatch.setattr(os, "statvfs", lambda _: threading.Event().wait())
    assert pause.ResourceGuard(Program(require_mount=("/proc",))).reason == "/proc does not answer"


def test_a_high_load(monkeypatch):
    monkeypatch.setattr(os, "getloadavg", lambda: (9, 0, 0))
    assert pause.ResourceGuard(Program(max_load=8)).reason == "the load is over max_load = 8"


def test_a_raised_rate_holds_at_once(mgr, start_worker, broker, queue):
    start_worker(NAPPER, "rate_limit = 1/h")
    broker.publish(queue, "00")
    wait_for(lambda: "ended" in mgr.log("w:0"))
    mgr.write("amqp.ini", mgr.read("amqp.ini").replace("1/h", "10/s"))
    mgr.cli("reload")
    wait_for(lambda: mgr.log("w:0").count("ended") == 2)


def test_a_guarded_worker_still_declares_its_queue(start_worker, broker, queue):
    start_worker(NAPPER, "min_free_memory = 99999G")
    wait_for(lambda: broker.consumers(queue) == 0)


def test_many_async_jobs_keep_their_slots_for_longer_than_a_lease(mgr, start_tasks, either_store):
    source = """
        @task
        async def long():
            await asyncio.sleep(12)
    """
    keys, sections = "threads = 1000\nmax_concurrent = 1000", f"{either_store}lease = 10\n"
    jobs = start_tasks(source, keys, sections).long.delay_many([()] * 1000)
    jobs[-1].get(timeout=90)
    wait_for(lambda: mgr.processes()["w:0"]["stats"]["handled"] == 1000)
    assert (mgr.processes()["w:0"]["stats"]["failed"], mgr.processes()["w:0"]["restarts"]) == (0, 0)
