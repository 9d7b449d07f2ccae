import json
import os
import socket
from contextlib import ExitStack, suppress

import pytest

from amqpmgr.control.server import MAX_CLIENTS
from tests.support.scripts import READY_AT_ONCE
from tests.support.waiting import wait_for


@pytest.fixture
def pids(mgr):
    mgr.script("child", READY_AT_ONCE)
    mgr.start("[consumer:mail]\nnumprocs = 2\ncommand = ./child")
    return mgr.pids()


def connect(mgr):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(mgr.socket))
    return connection


def exchange(mgr, data):
    with connect(mgr) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile().read()


def test_only_the_owner_may_connect(mgr, pids):
    assert mgr.socket.stat().st_mode & 0o777 == 0o600


def test_json_requests_are_answered_in_order_and_a_bad_one_changes_nothing(mgr, pids):
    requests = [
        ({"command": "stop", "targets": ["mail:0", "mial"]}, "did you mean mail?"),
        ({"command": "stop"}, "needs targets"),
        ({"command": "stop", "targets": [{}]}, "list of names"),
        ({"command": "stop", "target": "mail"}, "did you mean targets?"),
        ({"command": "stop", "targets": [os.getpid()]}, "not the pid of any of our"),
        ({"command": "stpo"}, "did you mean stop?"),
        ({"command": "scale", "program": "mail", "count": -1}, "whole number"),
        ({"command": "scale", "program": "mail", "count": True}, "needs a count"),
        ({"command": "restart", "batch": 0}, "1 or more"),
        ({"command": "restart", "targets": []}, "needs targets"),
        ({"command": "signal", "signal": "NOPE", "targets": "mail"}, "unknown signal"),
        ({"command": "shutdown", "keep_running": "no"}, "true or false"),
        ([], "expected an object"),
    ]
    lines = [json.dumps(request) for request, _ in requests]
    lines += ["{", "[" * 100_000, '{"command": "STATUS"}']
    *refusals, status = map(json.loads, exchange(mgr, "\r\n".join(lines).encode()).splitlines())
    causes = [cause for _, cause in requests] + ["not JSON"] * 2
    for answer, cause in zip(refusals, causes, strict=True):
        assert answer["ok"] is False
        assert cause in answer["error"]
    assert status["ok"] is True
    assert {p["name"]: p["pid"] for p in status["result"]["processes"]} == pids


def test_plain_text(mgr, pids):
    assert exchange(mgr, b"Status").splitlines()[1].split()[:4] == [
        *("mail:0", "running", "ok", str(pids["mail:0"]))
    ]
    assert exchange(mgr, b"STOP|%d\r\n" % pids["mail:0"]) == "ok\n"
    assert mgr.settle(1) == {"mail:1": pids["mail:1"]}
    assert exchange(mgr, b"stop|1\nstop\nstopall|7\n\xff\n").splitlines() == [
        "error: 1 is not the pid of any of our processes",
        "error: expected stop|PID",
        "error: stopall takes no pid",
        "error: unknown command '\ufffd'",
    ]
    assert exchange(mgr, b"reloadall|0") == "ok\n"
    wait_for(lambda: pids["mail:1"] not in mgr.real_pids())
    mgr.settle(2)


def test_commands_are_carried_out_after_the_client_has_gone(mgr, pids):
    with connect(mgr) as connection:
        connection.sendall(
            b"status\n" + b"copy|%d\n" % pids["mail:0"] * 2 + b"copy|%d" % pids["mail:1"]
        )
    mgr.settle(5)


def test_an_oversized_request_is_refused(mgr, pids):
    assert exchange(mgr, b"x" * 3 * 2**20) == "error: a request may have at most 1 MiB\n"
    answer = json.loads(
        exchange(mgr, b'{"command": "stop", "targets": ["all"]' + b" " * 2**20 + b"}\n")
    )
    assert "at most 1 MiB" in answer["error"]
    assert mgr.pids() == pids


def test_silent_slow_and_deaf_clients_delay_nobody(mgr, pids):
    with ExitStack() as stack:
        deaf = stack.enter_context(connect(mgr))
        deaf.setblocking(False)
        with suppress(BlockingIOError):
            deaf.sendall(b"status\n" * 100_000)
        for _ in range(MAX_CLIENTS * 2):
            with suppress(BrokenPipeError):
                stack.enter_context(connect(mgr)).sendall(b"stopall")  # it may yet go on: stopall|7
        assert mgr.pids() == pids
        mgr.cli("copy", "mail")
        mgr.settle(3)
        mgr.cli("shutdown")
