"""A task that keeps the GIL is held to its own timeout, and not to that of its program."""

import os

import pytest

from tests.support.waiting import wait_for


@pytest.mark.parametrize("keys", ["", "timeout = 1h", "threads = 2"])
def test_a_task_that_is_stuck_in_c_code_ends_its_worker(mgr, start_tasks, keys):
    tasks = start_tasks("@task(timeout=0.2)\ndef stuck(): sum(range(10**13))", keys)
    tasks.stuck.delay()
    (first, *_) = wait_for(lambda: mgr.events("exited"), timeout=60 + 2 * os.cpu_count())
    assert "killed by SIGVTALRM" in first["text"]


def test_the_watchdog_follows_the_timeout_of_each_task(start_tasks):
    source = """
        import signal

        def left():
            return signal.getitimer(signal.ITIMER_VIRTUAL)[0]

        @task(timeout=3600)
        def long(): return left()

        @task(timeout=1000)
        def short(): return left()

        @task
        def unlimited(): return left()
    """
    tasks = start_tasks(source, "qos = 3")
    handles = [task.delay() for task in (tasks.long, tasks.unlimited, tasks.short)]
    long, unlimited, short = (handle.get(30) for handle in handles)
    assert long > 3600 > short > 1000
    assert unlimited == 0
