"""Whatever a message holds, it is handled or becomes a dead letter, and its worker lives on."""

import itertools
import json
from datetime import datetime
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from amqpmgr.messaging import headers
from amqpmgr.messaging.serializers import SERIALIZERS
from tests.fuzz.values import JSON, TEXTS
from tests.support.waiting import wait_for

_OURS = [value for name, value in vars(headers).items() if name.isupper() and type(value) is str]
_NAMES = [*_OURS, "task", "id", "retries", "eta", "expires", "compression", "x-death", "a=b", ""]
_PLAIN = TEXTS | st.sampled_from(
    [None, True, -1, 2, 2**63 - 1, Decimal("1.5"), b"\xff", datetime(2026, 1, 2), "0001-01-01"]
)
_VALUES = _PLAIN | st.lists(_PLAIN, max_size=2) | st.dictionaries(st.just("k"), _PLAIN)
_SHORT = st.none() | st.sampled_from(["", "a\0b", "a\nb", b"\xff", "é" * 100])
_TYPES = [kind for serializer in SERIALIZERS.values() for kind in serializer.content_types]
_CALLS = st.tuples(JSON, JSON, JSON) | st.just([[], {}, {}])
_BODIES = (
    st.binary(max_size=8)
    | (JSON | _CALLS).map(lambda value: json.dumps(value).encode())
    | st.sampled_from([b"[" * 10**5, b"a:999999999:{", b"\xdd\xff\xff\xff\xff", b"[[],{},{}]"])
)
_PROPERTIES = st.fixed_dictionaries(
    {
        "content_type": st.sampled_from(["application/json", "text/plain", *_TYPES]) | _SHORT,
        "message_id": _SHORT,
        "correlation_id": _SHORT,
        "reply_to": _SHORT,
        "priority": st.none() | st.integers(0, 255),
        "headers": st.dictionaries(st.sampled_from(_NAMES), _VALUES, max_size=4),
    }
)
_APP = """
    from amqpmgr import App
    app = App()
    app.task(name="t")(lambda *args, **kwargs: args)
    def handle(message): return message.data
"""


@pytest.mark.parametrize(
    "keys",
    [
        "function = app:handle",
        "function = app:handle\nrecord = yes",
        "function = app:app",
        "exec = cat",
    ],
)
def test_no_message_ends_a_worker_or_stays_unsettled(mgr, broker, queue, keys):
    mgr.write("app.py", _APP)
    mgr.start(
        f"{broker.section}[consumer:w]\nqueueName = {queue}\n{keys}\nretries = 1\nretry_delay = 0.01"
    )
    before, numbers = mgr.pids(), itertools.count()

    @settings(max_examples=300)
    @given(_BODIES, _PROPERTIES)
    @example(b"", {"headers": {"retries": 2**63 - 1}})
    @example(b"", {"headers": {"id": ""}})
    @example(b"x", {"headers": {"id": ""}})
    def publish(body, properties):
        task = {"task": "t", "id": str(next(numbers))}
        broker.publish(queue, [body], **properties | {"headers": task | properties["headers"]})

    publish()
    wait_for(lambda: not broker.ready(queue) and not mgr.processes()["w:0"]["stats"]["unacked"], 60)
    assert mgr.pids() == before
    assert mgr.processes()["w:0"]["stats"]["handled"]
    mgr.cli("dead", "list", queue, "-n", 1000)
    mgr.cli("jobs", "list", "-n", 1000)
    mgr.cli("shutdown")
