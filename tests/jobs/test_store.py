"""One contract for both stores."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from amqpmgr.config.jobs import StoreAddress
from amqpmgr.config.servers import Redis
from amqpmgr.jobs.enqueuer import new_id
from amqpmgr.jobs.model import STATES
from amqpmgr.jobs.repository import PROCESSES, JobRepository
from amqpmgr.jobs.stores.base import JobGroup, Total, open_store
from amqpmgr.util.errors import ServerError
from tests.support.waiting import wait_for

NEW = {"state": [None]}


@pytest.fixture(params=["sqlite", "redis"])
def new_address(request, tmp_path):
    if request.param == "sqlite":
        return lambda: StoreAddress(str(tmp_path / new_id() / "jobs.sqlite"))
    server = Redis(port=request.getfixturevalue("redis_server").port)
    return lambda: StoreAddress("", server, new_id())


@pytest.fixture
def store(new_address):
    with closing(open_store(new_address())) as opened:
        yield opened


def job(name="n", state="PENDING", updated=1.0, **fields):
    return {"name": name, "state": state, "updated": updated, **fields}


def test_a_job_changes_only_if_it_is_as_expected(store):
    odd = "é\0\"'\ud800\n\t/"
    assert store.put("a", job(updated=1798261200.123456, error=odd, is_queued=False), NEW)
    assert not store.put("a", job("other"), NEW)
    assert not store.put("a", {"node": "x"}, {"state": ["PENDING"], "owner": ["somebody"]})
    assert store.put("a", {"node": "y"}, {"updated": [1798261200.123456], "owner": [None]})
    assert not store.put("absent", {"node": "y"}, {"state": STATES})
    assert store.put("a", {"node": "y"}, {"error": ["", odd]})
    assert not store.put("a", {"node": "x"}, {"error": [odd[:-1], odd + odd]})
    assert not store.put("a", {"node": "x"}, {"error": []})
    (found,) = store.get(["absent", "a"])
    assert (found.name, found.node, found.error, found.is_queued) == ("n", "y", odd, False)


def test_several_writes_are_made_in_order_and_each_has_its_own_result(store):
    writes = [
        ("é", job(key="k"), NEW),
        ("b", job(key="k"), NEW),
        ("é", {"state": "SUCCESS", "seconds": 2.5}, {"state": ["PENDING"]}),
        ("é", {"state": "STARTED"}, {"state": ["PENDING"]}),
        ("c", job(key="k"), NEW),
    ]
    assert store.put_many(writes) == [True, False, True, False, True]
    assert store.totals() == {("n", "SUCCESS"): (1, 2.5), ("n", "PENDING"): (1, 0)}
    assert [each.id for each in store.get(["é", "b", "c"])] == ["é", "c"]
    assert store.put_many([]) == []
    assert store.put_many([(str(n), job(), NEW) for n in range(9000)]) == [True] * 9000


def test_a_key_is_held_while_its_job_is_active(store):
    assert store.put("a", job(key="k"), NEW)
    assert not store.put("b", job(key="k"), NEW)
    assert (store.find("k"), store.get(["b"])) == ("a", [])
    store.put("a", {"state": "FAILURE"}, {})
    assert store.put("b", job(key="k", alias="first"), NEW)
    store.put("b", {"alias": "second"}, {})
    store.delete(JobGroup("n", "FAILURE"), 2, 10)
    assert list(map(store.find, ["k", "first", "second"])) == ["b", None, "b"]
    store.delete(JobGroup("n", "PENDING"), 2, 10)
    assert list(map(store.find, ["k", "second"])) == [None, None]


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from("abcde"), st.sampled_from(["x", 'y"z']), st.sampled_from(STATES))
    )
)
def test_totals_and_searches_follow_any_changes(new_address, changes):
    with closing(open_store(new_address())) as store:
        model = {}
        for moment, (job_id, name, state) in enumerate(changes):
            store.put(job_id, job(name, state, moment, seconds=moment), {})
            model[job_id] = JobGroup(name, state), moment
        expected = {}
        for group, seconds in model.values():
            jobs, total = expected.get(group, (0, 0))
            expected[group] = Total(jobs + 1, total + seconds)
        assert store.totals() == expected
        matching = [(at, i) for i, (group, at) in model.items() if group.name == "x" and at >= 2]
        found = JobRepository(store).search("X", since=2, limit=3)
        assert [each.id for each in found] == [i for _, i in sorted(matching, reverse=True)[:3]]


def test_leases(store):
    assert [store.acquire_lease("n", token, 60, 2) for token in ("p.1", "q.1", "r.1", "p.1")] == [
        1,
        2,
        0,
        2,
    ]
    store.release_all("p")
    assert store.acquire_lease("n", "r.1", 0.05, 2) == 2
    wait_for(lambda: store.holders("n") == {"q.1"})
    store.release("n", "q.1")
    assert store.acquire_lease("n", "s.1", 60, 1) == 1


def test_turns(store):
    waits = [store.reserve("n", 100, 150) for _ in range(4)]
    assert [round(wait, -2) for wait in waits] == [0, 100, 200, 200]


def test_the_job_of_a_silent_worker_is_not_started(store):
    store.acquire_lease(PROCESSES, "alive", 60, 9)
    for owner in ("alive", "dead"):
        store.put(owner, job(state="STARTED", owner=f"{owner}.1"), NEW)
    assert [JobRepository(store).get(owner).state for owner in ("alive", "dead")] == [
        "STARTED",
        "RETRY",
    ]


def test_only_old_records_of_ended_jobs_are_forgotten(store):
    for state, age in [("SUCCESS", 100), ("FAILURE", 1), ("PENDING", 100)]:
        store.put(state, job(state=state, updated=time.time() - age), NEW)
    assert sum(JobRepository(store).forget_old(50)) == 1
    assert {each.id for each in JobRepository(store).search()} == {"FAILURE", "PENDING"}


def test_a_newer_format_is_left_alone(new_address):
    with closing(open_store(address := new_address())) as store:
        store.totals()
    if address.redis:
        redis.Redis(port=address.redis.port).set(f"{address.prefix}:format", 2)
    else:
        with closing(sqlite3.connect(address.path)) as database:
            database.execute("PRAGMA user_version = 2")
    with pytest.raises(ServerError, match="format 2, from a newer amqpmgr"):
        open_store(address).put("a", job(), NEW)


def test_closing_it_breaks_no_call_of_another_thread(store):
    with ThreadPoolExecutor(1) as other:
        calls = other.submit(lambda: [store.totals() for _ in range(300)])
        while not calls.done():
            store.close()
        assert calls.result() == [{}] * 300


def test_leases_are_renewed_together_as_far_as_the_limit_allows(store):
    store.acquire_lease("n", "p.1", 60, 2)
    assert store.renew_leases("n", ["p.2", "p.3", "p.1"], 60, 2) == [True, False, True]
    assert store.holders("n") == {"p.1", "p.2"}
