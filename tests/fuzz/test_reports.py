import itertools
import json

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.fuzz.values import JSON, SCALARS
from tests.support.console import Console
from tests.support.scripts import READY_AT_ONCE
from tests.support.waiting import wait_for

_NAMES = st.sampled_from(
    [
        "handled",
        "failed",
        "handling_seconds",
        "unacked",
        "subscribed",
        "trouble",
        "held",
        "paused",
        "limited",
        "refused",
    ]
)
_EVENTS = st.sampled_from(["ready", "busy", "idle", "stats"])
_STATS = st.dictionaries(_NAMES, SCALARS, max_size=5)
_numbers = itertools.count()


@pytest.fixture
def console(mgr, broker, queue):
    broker.declare(queue)
    broker.publish(queue, "abc")
    mgr.script("child", READY_AT_ONCE)
    pool = f"[consumer:w]\nqueueName = {queue}\ncommand = ./child\nminprocs = 1\nmaxprocs = 1"
    mgr.start(f"{broker.section}[web]\nport = 0\n{pool}")
    return Console(mgr)


@settings(max_examples=200)
@given(_EVENTS, _STATS, st.binary(max_size=20) | JSON.map(lambda value: json.dumps(value).encode()))
@example(event="busy", stats={"unacked": 10**400}, noise=b"")
def test_no_report_breaks_the_status_or_hides_the_next(mgr, console, event, stats, noise):
    child, stats = psutil.Process(mgr.pids()["w:0"]).environ(), stats | {"number": next(_numbers)}
    start = f"{child['AMQPMGR_ID']} {event} ".encode()
    with open(child["AMQPMGR_PIPE"], "wb") as pipe:
        pipe.write(b"\n".join((noise, start + noise, start + json.dumps(stats).encode(), b"")))
    is_taken = len(json.dumps(stats)) < 3900 and not {10**400, 1e308} & set(stats.values())
    if is_taken:
        wait_for(lambda: mgr.processes()["w:0"]["stats"] == stats)
    assert [console.get(path).status for path in ("/metrics", "/api/status", "/")] == [200] * 3
