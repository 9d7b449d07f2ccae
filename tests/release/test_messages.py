"""Queues, delayed messages and dead letters outlive a release, in RabbitMQ and in beanstalkd."""

import json

import greenstalk
import pytest

from tests.release import internals, shop
from tests.release.samples import changes, sample, shape_changes
from tests.support.waiting import wait_for

TOPOLOGY = sample("topology.json")
MESSAGES = sample("messages.json")
TUBE = sample("tube.json")


def start(mgr, vhost):
    shop.start(mgr, vhost.section + shop.QUEUES + shop.ORDERS)


def dead_letters(mgr, queue="orders"):
    return mgr.call("dead list", queue=queue)["messages"]


def seen(note):
    return note["text"], note["attempt"], note["exchange"], note["routing_key"], note["headers"]


@pytest.mark.parametrize("first_to_declare", ["the release", "today"])
def test_both_share_the_queues_and_the_delay_ladder(mgr, vhost, first_to_declare):
    """RabbitMQ refuses the second to declare if any argument differs."""
    if first_to_declare == "the release":
        vhost.declare(TOPOLOGY)
    start(mgr, vhost)
    for options in ({}, {"priority": 9}, {"queue": "order.paid", "exchange": "shop"}):
        mgr.call("publish", **{"queue": "orders", "body": "of today", "delay": 0.05} | options)
    wait_for(lambda: shop.done(mgr) == ["of today"] * 3)
    vhost.declare(TOPOLOGY)

    for message in MESSAGES["delayed"].values():
        vhost.publish(message)
    wait_for(lambda: len(shop.notes(mgr)) >= 6)
    assert sorted(map(seen, shop.notes(mgr)[3:])) == [
        ("to a queue", 1, "", "orders", {"tenant": "acme"}),
        ("to an exchange", 1, "shop", "order.paid", {"tenant": "acme"}),
        ("urgent", 1, "", "orders", {"tenant": "acme"}),
    ]
    assert mgr.status()["problems"] == []


def test_a_retry_keeps_its_attempt_and_ends_in_a_dead_letter_of_the_same_form(mgr, vhost):
    vhost.declare(TOPOLOGY)
    start(mgr, vhost)
    vhost.publish(MESSAGES["retry"])
    (letter,) = wait_for(lambda: dead_letters(mgr))
    of_the_run = dict.fromkeys(("id", "traceback", "failed_at"))
    assert changes(MESSAGES["dead list"][0] | of_the_run, letter | of_the_run) == []
    assert shape_changes(MESSAGES["dead letter"], vhost.take_one("orders.dead")) == []

    mgr.write("fixed", "")
    vhost.publish(MESSAGES["retry"])
    (note,) = wait_for(lambda: shop.notes(mgr))
    assert seen(note) == ("bad order", 2, "shop", "order.paid", {"tenant": "acme"})


def test_a_dead_letter_is_listed_as_before_and_retried(mgr, vhost):
    vhost.declare(TOPOLOGY)
    vhost.publish(MESSAGES["dead letter"])
    mgr.write("fixed", "")
    start(mgr, vhost)
    assert changes(MESSAGES["dead list"], dead_letters(mgr)) == []

    mgr.cli("dead", "retry", "orders", "--id", MESSAGES["dead list"][0]["id"])
    (note,) = wait_for(lambda: shop.notes(mgr))
    assert seen(note) == ("bad order", 1, "shop", "order.paid", {"tenant": "acme"})
    assert dead_letters(mgr) == []


@pytest.fixture
def tube_client(mgr, tmp_path):
    """The server is new, so its first job gets the id that the release's note names."""
    with (
        internals.Beanstalkd(tmp_path) as server,
        greenstalk.Client(("127.0.0.1", server.port), use="thumbs", watch="thumbs") as client,
    ):
        client.put("bad image")
        client.bury(client.reserve())
        client.use("thumbs.dead")
        client.put(TUBE["note"])
        shop.start(mgr, f"[beanstalk]\nport = {server.port}\n{shop.THUMBS}")
        yield client


def test_a_buried_job_is_listed_with_its_note_and_gets_one_of_the_same_form(mgr, tube_client):
    assert changes(TUBE["dead list"], dead_letters(mgr, "thumbs")) == []

    mgr.cli("dead", "retry", "thumbs")
    tube_client.watch("thumbs.dead")
    tube_client.ignore("thumbs")
    released, today = json.loads(TUBE["note"]), json.loads(tube_client.reserve(30).body)
    assert shape_changes(released, today) == []
    assert (today["job"], today["burial"]) == (released["job"], released["burial"] + 1)
