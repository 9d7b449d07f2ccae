import pytest

from tests.support.waiting import wait_for

MEETING = {
    "plain": """
        import threading
        meeting = threading.Barrier(4)
        def handle(message):
            meeting.wait()
    """,
    "async": """
        import asyncio
        meeting = asyncio.Barrier(4)
        async def handle(message):
            await meeting.wait()
    """,
}


@pytest.mark.parametrize("kind", MEETING)
def test_threads_run_messages_at_once(mgr, broker, queue, start_worker, kind):
    start_worker(MEETING[kind], "threads = 4")
    broker.publish(queue, map(str, range(400)))
    wait_for(lambda: mgr.processes()["w:0"]["stats"]["handled"] == 400)
    mgr.cli("shutdown")
    assert broker.ready(queue) == 0


def test_an_ack_does_not_cover_a_message_that_still_runs(mgr, broker, queue, start_worker):
    source = "import time\ndef handle(m): time.sleep(600 * (m.body == b'slow'))"
    start_worker(source, "threads = 2\nautorestart = no")
    broker.publish(queue, ["slow", *"abcdef"])
    wait_for(lambda: mgr.processes()["w:0"]["stats"]["handled"] == 6)
    mgr.cli("signal", "KILL", "w")
    wait_for(lambda: broker.ready(queue))
    assert broker.take(queue)[0][1] == b"slow"


def test_a_restart_in_full_flow_runs_each_message_once(mgr, broker, queue, start_worker):
    source = "import os, time\ndef handle(m): time.sleep(0.01); os.write(1, m.body + b'\\n')"
    start_worker(source, "threads = 5\nqos = 20")
    broker.publish(queue, map(str, range(1500)))
    mgr.cli("restart")
    wait_for(lambda: len(set(mgr.log("w:0").split())) == 1500)
    mgr.cli("shutdown")
    assert (len(mgr.log("w:0").split()), broker.ready(queue)) == (1500, 0)
