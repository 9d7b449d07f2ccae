"""Whatever a message holds, it has exactly one outcome, and its worker lives on.

The message is handled, or becomes a dead letter, or is a job that must not run.
"""

import json
from collections import Counter
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from amqpmgr.message import headers
from amqpmgr.message.serializers import SERIALIZERS
from tests.fuzz.values import JSON, TEXTS
from tests.support.waiting import wait_for

_OURS = [value for name, value in vars(headers).items() if name.isupper() and type(value) is str]
_NAMES = [*_OURS, "task", "id", "retries", "eta", "expires", "compression", "x-death", "a=b", ""]
_LONG_AGO = "0001-01-01"
_PLAIN = TEXTS | st.sampled_from(
    [None, True, -1, 2, 2**63 - 1, Decimal("1.5"), b"\xff", datetime(2026, 1, 2), _LONG_AGO]
)
_VALUES = _PLAIN | st.lists(_PLAIN, max_size=2) | st.dictionaries(st.just("k"), _PLAIN)
_SHORT = st.none() | st.sampled_from(["", "a\0b", "a\nb", b"\xff", "é" * 100])
_TYPES = [kind for serializer in SERIALIZERS.values() for kind in serializer.content_types]
_TASK = b"[[],{},{}]"
_CALLS = st.tuples(JSON, JSON, JSON) | st.just([[], {}, {}])
_BODIES = (
    st.binary(max_size=8)
    | (JSON | _CALLS).map(lambda value: json.dumps(value).encode())
    | st.sampled_from([b"[" * 10**5, b"a:999999999:{", b"\xdd\xff\xff\xff\xff", _TASK])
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
    from amqpmgr import App, Hooks
    app = App()
    app.task(name="t")(lambda *args, **kwargs: args)
    def handle(message): return message.data

    class NoteHandled(Hooks):
        def after_handle(self, message, result):
            with open("handled", "a") as file:
                print(message.headers["number"], file=file)
"""
_REFUSAL = " does not run: "


def job_id(table, runs_tasks):
    """The job that a message with these headers claims to be, if any."""
    is_task = runs_tasks and isinstance(table["task"], str)
    claims = (table.get(headers.JOB), table["id"] if is_task else None)
    return next((claim for claim in claims if claim and isinstance(claim, str)), None)


def may_be_refused(table, published, runs_tasks):
    """A job does not run once it has expired, or after another message has been that job."""
    if not (job := job_id(table, runs_tasks)):
        return False
    has_expired = runs_tasks and table.get("expires") == _LONG_AGO
    return has_expired or any(
        job_id(other, runs_tasks) == job for other in published if other is not table
    )


@pytest.mark.parametrize(
    "keys",
    [
        "function = app:handle",
        "function = app:handle\nrecord = yes",
        "function = app:app",
        "exec = cat",
    ],
)
def test_every_message_has_one_outcome_and_none_ends_a_worker(mgr, broker, queue, keys):
    mgr.write("app.py", _APP)
    consumer = f"[consumer:w]\nqueueName = {queue}\n{keys}\nhooks = app:NoteHandled\n"
    mgr.start(f"{broker.section}{consumer}retries = 1\nretry_delay = 0.01")
    before, published, runs_tasks = mgr.pids(), [], keys.endswith("app:app")

    @settings(max_examples=300)
    @given(_BODIES, _PROPERTIES)
    @example(b"", {"headers": {"retries": 2**63 - 1}})
    @example(b"", {"headers": {"id": ""}})
    @example(b"x", {"headers": {"id": ""}})
    @example(_TASK, {"content_type": "application/json", "headers": {"expires": _LONG_AGO}})
    @example(_TASK, {"content_type": "application/json", "headers": {headers.JOB: "twin"}})
    @example(_TASK, {"content_type": "application/json", "headers": {headers.JOB: "twin"}})
    def publish(body, properties):
        number = len(published)
        published.append(
            {"task": "t", "id": f"job{number}", "number": number} | properties["headers"]
        )
        broker.publish(queue, [body], **properties | {"headers": published[-1]})

    def without_outcome():
        handled, refused = mgr.read("handled").count("\n"), mgr.log("w:0").count(_REFUSAL)
        return len(published) - handled - (broker.ready(f"{queue}.dead") or 0) - refused

    publish()
    with suppress(AssertionError):  # the checks below say which messages are missing
        wait_for(lambda: without_outcome() <= 0, 90)
    assert mgr.pids() == before
    mgr.cli("dead", "list", queue, "-n", 1000)
    mgr.cli("jobs", "list", "-n", 1000)
    mgr.cli("shutdown")

    outcomes = Counter(map(int, mgr.read("handled").split()))
    assert outcomes, "nothing was handled"
    if broker.look(f"{queue}.dead"):
        outcomes.update(letter.headers["number"] for letter, _ in broker.take(f"{queue}.dead"))
    assert [published[number] for number, count in outcomes.items() if count > 1] == []

    rest = [table for table in published if table["number"] not in outcomes]
    assert [table for table in rest if not may_be_refused(table, published, runs_tasks)] == []
    refused, log = Counter(job_id(table, runs_tasks) for table in rest), mgr.log("w:0")
    assert {job: log.count(f"amqpmgr: job {job}{_REFUSAL}") for job in refused} == refused
    assert log.count(_REFUSAL) == len(rest)
    assert broker.ready(queue) == 0
