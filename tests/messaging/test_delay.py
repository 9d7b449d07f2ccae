import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr import PublishError, Queue
from amqpmgr.brokers.rabbitmq import ladder
from tests.support.waiting import wait_for


def arrivals(broker, queue):
    """A list that fills with the time, properties and body of each delivery."""
    found = []
    broker.channel.basic_consume(
        queue, lambda _c, _m, p, body: found.append((time.time(), p, body)), auto_ack=True
    )
    return found


@given(st.floats(0.000_001, 60 * 86400))
def test_the_steps_add_up_to_no_less_than_the_delay(delay):
    assert delay - 1e-8 <= ladder.units(delay) / 100 <= delay + 0.01


@pytest.mark.parametrize("priority", [None, 9])
def test_no_message_is_early(client, broker, queue, priority):
    broker.declare(queue)
    found, chance = arrivals(broker, queue), random.Random(5)
    for _ in range(100):
        delay = chance.uniform(0.001, 1.5)
        client.publish(queue, time.time() + delay, delay=delay, priority=priority)
    wait_for(lambda: len(found) == 100)
    assert all(at >= float(body) and p.priority == priority for at, p, body in found)


def test_a_short_delay_does_not_wait_behind_a_long_one(client, broker, queue):
    broker.declare(queue)
    for delay in (30 * 86400, 3600, 0.2):
        client.publish(queue, delay, delay=delay, headers={"mine": 1})
    wait_for(lambda: broker.ready(queue))
    ((properties, body),) = broker.take(queue)
    assert (body, properties.headers["mine"]) == (b"0.2", 1)


def test_through_an_exchange_it_keeps_its_routing_key(client, broker, queue):
    client.declare(Queue(queue, exchange=queue, exchange_type="topic", routing_key="order.*"))
    for key in ("order.paid", "oder.paid"):
        client.publish(key, key, exchange=queue, delay=0.05)
    wait_for(lambda: broker.ready(queue) == broker.ready(f"{queue}_AE") == 1)
    assert broker.channel.basic_get(queue, auto_ack=True)[0].routing_key == "order.paid"


@pytest.mark.parametrize("options", [{}, {"exchange": "absent"}])
def test_a_missing_destination_is_refused_at_once(client, options):
    with pytest.raises(PublishError, match="named absent") as caught:
        client.publish("absent", "x", delay=60, **options)
    assert caught.value.unroutable == {0: "x"}


@pytest.mark.parametrize("kind", ["queue", "exchange"])
def test_a_message_whose_destination_was_deleted_meanwhile_is_kept(client, broker, queue, kind):
    client.declare(Queue(queue, exchange=queue))
    client.publish(queue, queue, delay=2, exchange=queue if kind == "exchange" else "")
    getattr(broker.channel, f"{kind}_delete")(queue)
    wait_for(lambda: broker.ready("amqpmgr.undelivered"))
    assert [body for _, body in broker.take("amqpmgr.undelivered")] == [queue.encode()]


def test_the_names_that_waiting_messages_depend_on(client, broker, queue):
    broker.declare(queue)
    sent = time.time() * 1000
    client.publish(queue, "x", delay=0.03)
    wait_for(lambda: broker.ready(queue))
    headers = broker.take(queue)[0][0].headers
    assert sorted(death["queue"] for death in headers["x-death"]) == [
        "amqpmgr.delay.v1.00",
        "amqpmgr.delay.v1.01",
    ]
    assert sent + 30 <= headers.pop("amqpmgr-delay-due") <= time.time() * 1000 + 1
    assert {name: value for name, value in headers.items() if name.startswith("amqpmgr")} == {
        "amqpmgr-delay-0": True,
        "amqpmgr-delay-1": True,
        "amqpmgr-delay-to": queue,
        "amqpmgr-exchange": "",
        "amqpmgr-routing-key": queue,
    }


def test_what_an_exchange_cannot_route_holds_up_nothing(client, broker, queue):
    client.declare(Queue(queue, exchange=queue, alternate_exchange=False))
    client.publish_many("mistyped", range(100), exchange=queue, delay=0.01)
    client.publish(queue, "good", exchange=queue, delay=0.01)
    wait_for(lambda: broker.ready(queue) == 1)


def test_a_delay_is_not_shown_as_a_failure(mgr, client, broker, queue):
    broker.declare(queue)
    client.publish(queue, "x", delay=0.03, headers={"mine": 1})
    wait_for(lambda: broker.ready(queue))
    mgr.start(broker.section)
    (message,) = mgr.call("queues peek", queue=queue)["messages"]
    assert (message["error"], message["headers"]) == (None, {"mine": 1})
