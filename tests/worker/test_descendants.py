"""The processes that an attempt started end with it, and no others do."""

import os

import pytest

from tests.support.instance import is_alive
from tests.support.waiting import wait_for

# Each attempt writes the pids of its sleepers to a file that is named after its message.
APP = """
    import asyncio, concurrent.futures, os, subprocess, time

    helper = subprocess.Popen(["sleep", "900"])
    open("helper", "w").write(str(helper.pid))
    pool = concurrent.futures.ProcessPoolExecutor(1)

    def script(message):
        name = message.body.decode()
        return f"sleep 900 & a=$!; timeout 900 sleep 900 & echo $a $! > {name}; wait"

    def plain(message):
        subprocess.run(script(message), shell=True)

    def in_new_session(message):
        subprocess.run(script(message), shell=True, start_new_session=True)

    def orphaning(message):
        os.system(script(message).removesuffix("; wait"))
        time.sleep(900)

    async def awaiting(message):
        if message.body == b"innocent":  # starts later than the other, and never times out
            await asyncio.create_subprocess_shell(script(message))
        else:
            await (await asyncio.create_subprocess_shell(script(message))).wait()

    def pooled(message):
        pid = pool.submit(os.getpid).result()
        time.sleep(message.data)
        return pid
"""


@pytest.fixture
def start(mgr, broker, queue):
    def start(keys, library="asyncio"):
        mgr.write("app.py", f"{APP}\n    import {library}")
        mgr.start(f"{broker.section}[consumer:w]\nqueueName = {queue}\nretries = 0\n{keys}")

    return start


def pids_in(mgr, name):
    return [int(pid) for pid in wait_for(lambda: mgr.read(name)).split()]


def await_end(pids):
    wait_for(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("function", ["plain", "in_new_session", "orphaning", "awaiting"])
def test_they_end_with_a_function_that_times_out(mgr, broker, queue, start, function):
    start(f"function = app:{function}\ntimeout = 2")
    broker.publish(queue, ["slow"])
    await_end(pids_in(mgr, "slow"))
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    assert is_alive(*pids_in(mgr, "helper"))
    assert mgr.processes()["w:0"]["restarts"] == 0


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_those_of_another_coroutine_are_spared(mgr, broker, queue, start, library):
    start("function = app:awaiting\ntimeout = 3\nthreads = 2", library)
    broker.publish(queue, ["slow"])
    slow = pids_in(mgr, "slow")
    broker.publish(queue, ["innocent"])
    await_end(slow)
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    assert all(map(is_alive, pids_in(mgr, "innocent") + pids_in(mgr, "helper")))


def test_they_end_with_a_thread_that_cannot_be_interrupted(mgr, broker, queue, start):
    start("function = app:plain\ntimeout = 2\nthreads = 2")
    mgr.kill_daemon()  # so that it is the worker that ends them
    broker.publish(queue, ["slow"])
    await_end(pids_in(mgr, "slow"))


def test_a_process_pool_survives_the_attempt_that_first_used_it(client, broker, queue, start):
    start("function = app:pooled\ntimeout = 2")
    client.publish(queue, 900)
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    assert is_alive(client.call(queue, 0))


@pytest.mark.parametrize("threads", [1, 2])
def test_what_a_command_leaves_in_the_background_ends_with_it(mgr, broker, queue, start, threads):
    mgr.script(
        "job",
        """
        read -r name
        (sleep 900 & echo $! > $name.draft)
        (timeout 900 sleep 900 & echo $! >> $name.draft)
        (env -i sleep 900 & echo $! >> $name.draft)
        setsid sh -c "echo \\$\\$ > $name.detached; exec sleep 900" &
        until [ -s $name.detached ]; do sleep 0.02; done
        mv $name.draft $name
        until [ -e $name.release ]; do sleep 0.02; done
        """,
    )
    start(f"exec = ./job\nthreads = {threads}")
    broker.publish(queue, ["first", "second"])
    first = pids_in(mgr, "first")
    beside = pids_in(mgr, "second") if threads > 1 else []
    mgr.write("first.release", "")
    await_end(first)
    wait_for(lambda: mgr.processes()["w:0"]["stats"]["handled"] == 1)
    assert all(map(is_alive, beside + pids_in(mgr, "first.detached")))


def test_a_command_that_exits_at_once_leaves_nothing(mgr, broker, queue, start):
    mgr.script("job", "(timeout 900 sleep 900 & echo $! >> pids)")
    start("exec = ./job")
    broker.publish(queue, "abc")
    wait_for(lambda: mgr.processes()["w:0"]["stats"]["handled"] == 3)
    await_end(pids_in(mgr, "pids"))


def test_a_command_ends_with_a_worker_that_is_killed(mgr, broker, queue, start):
    mgr.script("job", "timeout 900 sleep 900 & echo $$ $! > pids; wait")
    start("exec = ./job\nautorestart = no")
    broker.publish(queue, "x")
    pids = pids_in(mgr, "pids")
    os.kill(mgr.pids()["w:0"], 9)
    await_end(pids)
