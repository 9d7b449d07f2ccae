"""`async def` handlers: tasks on one loop, which also runs between messages."""

import sys

import psutil
import pytest

from tests.support.waiting import wait_for

EITHER_LOOP = pytest.mark.parametrize("library", ["asyncio", "uvloop"])
GATED = """
    import asyncio, os

    gate = asyncio.Event()
    running, opener = set(), []

    async def open_gate():
        while not os.path.exists("release"):
            open("running", "w").write(str(len(running)))
            await asyncio.sleep(0.05)
        gate.set()

    async def handle(message):
        opener or opener.append(asyncio.create_task(open_gate()))
        running.add(message.body)
        await gate.wait()
        os.write(1, message.body + b"\\n")
"""
TICKING = """
    import asyncio, os

    tasks = []

    async def tick():
        while True:
            os.write(1, b"tick\\n")
            await asyncio.sleep(0.01)

    async def handle(message):
        tasks.append(asyncio.create_task(tick()))
        if message.body == b"bad":
            raise ValueError
"""


def stats(mgr):
    return mgr.processes()["w:0"]["stats"]


@EITHER_LOOP
def test_thousands_of_handlers_wait_on_a_few_threads(mgr, broker, queue, start_worker, library):
    start_worker(f"{GATED}\n    import {library}", "threads = 5000")
    broker.publish(queue, map(str, range(5000)))
    wait_for(lambda: mgr.read("running") == "5000")
    worker = psutil.Process(mgr.pids()["w:0"])
    assert worker.num_threads() < 10
    assert worker.memory_info().rss < 100 * 2**20
    mgr.write("release", "")
    mgr.cli("shutdown")
    assert (len(set(mgr.log("w:0").split())), broker.ready(queue)) == (5000, 0)


def test_threads_limits_the_handlers_whatever_the_prefetch(mgr, broker, queue, start_worker):
    start_worker(GATED, "threads = 7\nqos = 50")
    broker.publish(queue, map(str, range(50)))
    wait_for(lambda: stats(mgr)["unacked"] == 50)
    assert wait_for(lambda: mgr.read("running")) == "7"
    mgr.write("release", "")
    wait_for(lambda: stats(mgr)["handled"] == 50)


def test_a_stop_waits_for_the_running_tasks(mgr, broker, queue, start_worker):
    start_worker(GATED, "threads = 30\nqos = 40")
    broker.publish(queue, map(str, range(40)))
    wait_for(lambda: mgr.read("running") == "30")
    mgr.cli("signal", "TERM", "w")
    mgr.write("release", "")
    wait_for(lambda: len(mgr.log("w:0").split()) >= 40)
    mgr.cli("shutdown")
    assert sorted(map(int, mgr.log("w:0").split())) == list(range(40))
    assert broker.ready(queue) == 0


def test_an_ack_does_not_cover_a_task_that_still_runs(mgr, broker, queue, start_worker):
    source = "import asyncio\nasync def handle(m): await asyncio.sleep(600 * (m.body == b'slow'))"
    start_worker(source, "threads = 10\nautorestart = no")
    broker.publish(queue, [*"abc", "slow", *map(str, range(100))])
    wait_for(lambda: stats(mgr)["handled"] == 103)
    mgr.cli("signal", "KILL", "w")
    wait_for(lambda: broker.ready(queue))
    assert [body for _, body in broker.take(queue)] == [b"slow"]


@pytest.mark.parametrize("threads", [1, 5])
def test_a_background_task_runs_between_messages(mgr, broker, queue, start_worker, threads):
    start_worker(TICKING, f"threads = {threads}")
    broker.publish(queue, "x")
    wait_for(lambda: mgr.log("w:0").count("tick") > 20)
    broker.publish(queue, "y")
    wait_for(lambda: stats(mgr)["handled"] == 2)


def test_a_background_task_runs_while_a_message_is_held(mgr, broker, queue, start_worker):
    broker.declare(f"{queue}.dead", **{"x-max-length": 0, "x-overflow": "reject-publish"})
    start_worker(TICKING, "retries = 0")
    broker.publish(queue, ["bad"])
    wait_for(lambda: stats(mgr).get("held"))
    before = mgr.log("w:0").count("tick")
    wait_for(lambda: mgr.log("w:0").count("tick") > before + 20)


def test_with_one_thread_a_coroutine_runs_where_the_import_did(client, queue, start_worker):
    source = """
        import sqlite3
        database = sqlite3.connect(":memory:")  # it refuses any other thread
        async def handle(message): return database.execute("select 7").fetchone()[0]
    """
    start_worker(source)
    assert [client.call(queue, 0) for _ in range(2)] == [7, 7]


@pytest.mark.parametrize("threads", [1, 5])
def test_a_blocked_loop_keeps_the_connection(mgr, broker, queue, start_worker, threads):
    source = "import time\nasync def handle(m): time.sleep(4); print(m.redelivered, flush=True)"
    start_worker(source, f"threads = {threads}", amqp=f"{broker.section}heartbeat = 1\n")
    broker.publish(queue, "x")
    wait_for(lambda: stats(mgr)["handled"] == 1)
    mgr.cli("shutdown")
    assert (mgr.log("w:0").split(), broker.ready(queue)) == (["False"], 0)


@EITHER_LOOP
def test_each_kind_of_failure_is_retried_and_then_dead(mgr, broker, queue, start_worker, library):
    source = f"""
        import asyncio, sys, {library}

        class Empty(Exception):
            def __len__(self): return 0

        async def handle(message):
            await asyncio.sleep(0)
            if message.body == b"exit": sys.exit(3)
            if message.body == b"cancel": raise asyncio.CancelledError
            if message.body == b"empty": raise Empty
    """
    start_worker(source, "threads = 20\nretries = 1\nretry_delay = 0")
    broker.publish(queue, ["exit", "cancel", "empty", "good"] * 25)
    wait_for(lambda: broker.ready(f"{queue}.dead") == 75)
    wait_for(lambda: (stats(mgr)["handled"], stats(mgr)["failed"]) == (25, 150))
    assert mgr.processes()["w:0"]["restarts"] == 0


def test_a_hook_and_its_coroutine_share_a_context(mgr, client, queue, start_worker):
    source = """
        import contextvars, threading, amqpmgr

        current, local = contextvars.ContextVar("current"), threading.local()

        class Hook(amqpmgr.Hooks):
            def before_handle(self, message): local.token = current.set(message.data)
            def after_handle(self, message, result):
                current.reset(local.token)
                print("reset", flush=True)

        async def handle(message): return current.get()
    """
    start_worker(source, "threads = 5\nhooks = app:Hook")
    assert client.call(queue, 7) == 7
    wait_for(lambda: "reset" in mgr.log("w:0"))


@EITHER_LOOP
def test_the_shared_loop_is_uvloop_only_if_that_is_imported(client, queue, start_worker, library):
    source = f"""
        import asyncio, {library}
        async def handle(message): return type(asyncio.get_running_loop()).__module__
    """
    start_worker(source, "threads = 2")
    assert client.call(queue, 0).startswith(library)


def test_timeout_covers_a_background_task_that_blocks_the_loop(mgr, broker, queue, start_worker):
    source = """
        import asyncio, time

        def block():
            open("blocked", "w").write("yes")
            time.sleep(600)

        async def handle(message):
            asyncio.get_running_loop().call_later(0.1, block)
    """
    start_worker(source, "timeout = 0.5\nretries = 0")
    broker.publish(queue, "a")
    wait_for(lambda: mgr.read("blocked"))
    broker.publish(queue, "b")
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    ((properties, body),) = broker.take(f"{queue}.dead")
    assert body == b"b"
    assert "in block" in properties.headers["amqpmgr-traceback"]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_loop_that_is_stopped_runs_again(mgr, client, queue, start_worker, threads):
    source = """
        import asyncio

        def stop():
            asyncio.get_running_loop().stop()
            open("stopped", "w").write("yes")

        async def handle(message):
            if message.data: asyncio.get_running_loop().call_later(0.1, stop)
            return 7
    """
    start_worker(source, f"threads = {threads}")
    client.call(queue, 1)
    wait_for(lambda: mgr.read("stopped"))
    assert (client.call(queue, 0), mgr.processes()["w:0"]["restarts"]) == (7, 0)


def test_held_failures_do_not_hold_up_other_outcomes(broker, client, queue, start_worker):
    broker.declare(f"{queue}.dead", **{"x-max-length": 0, "x-overflow": "reject-publish"})
    start_worker("async def handle(m): return 10 // int(m.body)", "threads = 30\nretries = 0")
    broker.publish(queue, "0" * 20)
    assert client.call(queue, 2, timeout=30) == 5


@pytest.mark.rabbitmq4
@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_stop_takes_no_more_messages_while_it_waits(mgr, broker, queue, start_worker, kind):
    source = """
        import asyncio, os, signal

        # Python handles this after a SIGTERM that came before it.
        signal.signal(signal.SIGWINCH, lambda *_: open("release", "w").close())

        async def handle(message):
            os.write(1, b"began\\n")
            while not os.path.exists("last" if message.body == b"0" else "release"):
                await asyncio.sleep(0.05)
    """
    broker.declare(queue, **{"x-queue-type": kind})
    broker.publish(queue, map(str, range(500)))
    start_worker(source, "threads = 200\nautorestart = no")
    wait_for(lambda: mgr.log("w:0").count("began") == 200)
    mgr.cli("signal", "TERM", "w")
    mgr.cli("signal", "WINCH", "w")
    wait_for(lambda: stats(mgr)["handled"] == 199)
    assert broker.ready(queue) == 300
    mgr.write("last", "")
    mgr.cli("shutdown")
    wait_for(lambda: broker.ready(queue) >= 300)
    assert sorted(int(body) for _, body in broker.take(queue)) == list(range(200, 500))


def test_async_tasks_run_at_once_and_are_recorded(mgr, broker, queue):
    source = f"""
        import asyncio, amqpmgr

        app = amqpmgr.App.from_config()
        meeting = asyncio.Barrier(40)

        @app.task(queue={queue!r})
        async def double(n):
            await meeting.wait()
            return 2 * n

        if __name__ == "__main__":
            print(sum(job.get(timeout=30) for job in [double.delay(n) for n in range(80)]))
    """
    mgr.write("app.py", source)
    keys = f"queueName = {queue}\nfunction = app:app\nthreads = 40"
    mgr.start(f"{broker.section}[consumer:w]\n{keys}")
    assert mgr.run([sys.executable, "app.py"], cwd=mgr.folder).stdout.split() == ["6320"]
    assert psutil.Process(mgr.pids()["w:0"]).num_threads() < 20
