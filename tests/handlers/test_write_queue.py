import json
import os
import signal

import pytest

from amqpmgr.config.loader import load
from amqpmgr.demo.servers import free_port
from amqpmgr.transports.base import Address
from tests.support.instance import SLEEPER
from tests.support.waiting import freeze, wait_for

on_each_server = pytest.mark.parametrize("back_end", ["amqp", "redis", "beanstalk"])


def config(back_end, port):
    return f"""
        [handler]
        class = {back_end}
        [{back_end}]
        port = {port}
        [consumer:mail]
        numprocs = 2
        {SLEEPER}
    """


def counts(mgr):
    return mgr.status()["write_queue"]


def await_carried(mgr):
    """Makes changes until one has come through the server."""
    wait_for(lambda: not counts(mgr)["trouble"])
    before = counts(mgr)["carried"]

    def is_carried():
        mgr.call("stop", targets=["mail:0"])
        mgr.call("start", targets=["mail:0"])
        return counts(mgr)["carried"] > before

    wait_for(is_carried)


@on_each_server
def test_the_file_is_true_while_the_server_is_up_down_and_back(mgr, server_for, back_end):
    server = server_for(back_end)
    mgr.start(config(back_end, server.port))
    await_carried(mgr)
    mgr.settle(2)
    server.stop()
    try:
        mgr.cli("scale", "mail", 3)
        os.kill(mgr.settle(3)["mail:1"], signal.SIGKILL)
        wait_for(lambda: mgr.processes()["mail:1"]["restarts"] == 1)
        mgr.settle(3)
        assert "the process file is written directly" in mgr.cli("status", code=3).stdout
    finally:
        server.start()
    await_carried(mgr)
    mgr.settle(3)
    mgr.cli("status")


@on_each_server
def test_the_file_is_true_while_the_server_is_frozen(mgr, server_for, back_end):
    server = server_for(back_end)
    mgr.start(config(back_end, server.port))
    freeze(server)
    try:
        mgr.cli("stop", "mail:1")
        mgr.settle(1)
        wait_for(lambda: counts(mgr)["trouble"])
        mgr.cli("start", "mail:1")
        mgr.settle(2)
    finally:
        server.send_signal(signal.SIGCONT)
    await_carried(mgr)  # by now the stale changes have come too
    mgr.settle(2)


@on_each_server
def test_supervision_needs_no_server(mgr, back_end):
    mgr.start(config(back_end, free_port()) + f"[communication]\nclass = {back_end}")
    mgr.settle(2)
    assert "connection refused" in mgr.cli("status", code=3).stdout
    mgr.cli("shutdown")
    assert mgr.file_lines() == {}


@on_each_server
def test_two_instances_never_mix_and_nobody_can_forge_a_line(new_instance, server_for, back_end):
    first, second = new_instance(), new_instance()
    for mgr in (first, second):
        mgr.start(config(back_end, server_for(back_end).port))
        await_carried(mgr)
    assert "never made" not in first.error_log() + second.error_log()
    name = f"amqpmgr.{first.read('state/instance').strip()}.changes"
    with Address(load(str(first.config)).server(back_end), name).connect() as transport:
        row = ["mail", 5, 5, "-", 4242, ""]
        transport.send([json.dumps(["0" * 16, n, 99, row]).encode() for n in range(50)] + [b"\xff"])
    wait_for(lambda: "never made" in first.error_log())
    await_carried(first)
    assert not set(first.settle(2).values()) & set(second.settle(2).values())
