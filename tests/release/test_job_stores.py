"""Today's code reads the job stores that the release wrote, and goes on with their jobs."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest
import redis

import amqpmgr
from tests.release import shop
from tests.release.samples import changes, sample, sample_text
from tests.support.waiting import wait_for


def restore_sqlite(mgr):
    (mgr.state / "jobs").mkdir(parents=True)
    with closing(sqlite3.connect(mgr.state / "jobs/jobs.sqlite")) as database:
        database.executescript(sample_text("jobs-sqlite.sql"))
    return shop.jobs_section()


def restore_redis(port, prefix):
    with redis.Redis("127.0.0.1", port) as client:
        writers = {
            "string": client.set,
            "hash": lambda key, fields: client.hset(key, mapping=fields),
            "set": lambda key, members: client.sadd(key, *members),
            "zset": client.zadd,
        }
        for key, typed in sample("jobs-redis-keys.json").items():
            ((kind, value),) = typed.items()
            writers[kind](prefix + key.removeprefix("amqpmgr"), value)
    return shop.jobs_section(port, prefix)


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_every_job_is_read_whole_and_can_go_on(mgr, vhost, server_for, queue, store):
    released = sample(f"jobs-{store}.json")
    ids = {job["state"]: job["id"] for job in released["jobs"]}
    assert ids.keys() == {"PENDING", "RETRY", "SUCCESS", "FAILURE", "REVOKED"}
    is_redis = store == "redis"
    section = restore_redis(server_for("redis").port, queue) if is_redis else restore_sqlite(mgr)
    shop.start(mgr, vhost.section + section + shop.PAYMENTS)

    listed = mgr.call("jobs list")["jobs"]
    shown = [mgr.call("jobs show", id=job["id"])["job"] for job in listed]
    assert changes(released["jobs"], shown) == []
    assert changes(released["stats"], mgr.call("jobs stats")) == []
    app = amqpmgr.App.from_config(mgr.config)
    assert app.job(ids["SUCCESS"]).get(0) == {"charged": Decimal("19.90")}
    with pytest.raises(amqpmgr.RemoteError, match="the card was declined"):
        app.job(ids["FAILURE"]).get(0)

    # The waiting job still holds its unique key, and its message still finds its record.
    twin = app.send_task("charge", [1], queue="payments", unique="order 7")
    assert twin.id == ids["PENDING"]
    vhost.publish(released["pending message"])
    assert twin.get(30) == {"charged": Decimal("7.50")}

    # The failed job is published again from the copy of its message in the record.
    mgr.write("fixed", "")
    mgr.cli("jobs", "retry", ids["FAILURE"])
    wait_for(lambda: app.job(ids["FAILURE"]).state == "SUCCESS")
    assert shop.done(mgr) == ["charged -5", "charged 7.50"]
    counts = {task["name"]: task for task in mgr.call("jobs stats")["tasks"]}["charge"]
    assert (counts["SUCCESS"], counts["FAILURE"], counts["PENDING"]) == (3, 0, 0)
