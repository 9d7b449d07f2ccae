import subprocess

import pytest

from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def _configured(mgr, broker, queue):
    mgr.configure(broker.section)
    broker.declare(queue)


def test_a_message_for_each_line_of_stdin(mgr, broker, queue):
    lines = b'\xef\xbb\xbf{"a": 1}\r\n\n7\n\xff\nlast'
    subprocess.run(mgr.argv("publish", queue, "--priority", 3), input=lines, check=True)
    assert [
        (body, p.content_type, p.priority, p.delivery_mode) for p, body in broker.take(queue)
    ] == [
        (b'{"a": 1}', "application/json", 3, 2),
        (b"7", "text/plain", 3, 2),
        (b"\xff", None, 3, 2),
        (b"last", "text/plain", 3, 2),
    ]


def test_lines_go_out_as_they_come(mgr, broker, queue):
    publisher = mgr.background("publish", queue, stdin=subprocess.PIPE)
    print("first", file=publisher.stdin, flush=True)
    wait_for(lambda: broker.ready(queue) == 1)
    assert publisher.communicate("x\n" * 3000)[0] == f"published 3001 to {queue}\n"
    publisher.stdin = None
    assert broker.ready(queue) == 3001


def test_through_an_exchange(mgr, broker, queue):
    broker.channel.queue_bind(queue, "amq.direct", f"{queue}.key")
    mgr.cli("publish", f"{queue}.key", "", "--exchange", "amq.direct")
    assert [body for _, body in broker.take(queue)] == [b""]


def test_a_message_that_reaches_no_queue_is_an_error(mgr, broker, queue):
    error = mgr.cli("publish", "absent", "x", code=1).stderr
    assert error.endswith("to absent: there is no queue named absent (0 queued; 1 unroutable)\n")
    assert (
        "no exchange 'absent'"
        in mgr.cli("publish", queue, "x", "--exchange", "absent", code=1).stderr
    )
    broker.declare(f"{queue}.full", **{"x-max-length": 2, "x-overflow": "reject-publish"})
    assert "(2 queued;" in mgr.cli("publish", f"{queue}.full", input="x\n" * 5, code=1).stderr
