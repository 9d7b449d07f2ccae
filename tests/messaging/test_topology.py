import zlib

import pytest

from amqpmgr import Client, Error, Queue
from tests.support.broker import CLASSIC, QUORUM
from tests.support.waiting import wait_for


def test_queues_are_declared_at_start_on_reload_and_by_a_client(mgr, broker, queue):
    mgr.start(f"{broker.section}[queue:{queue}a]")
    assert broker.ready(f"{queue}a") == 0
    mgr.configure(f"{broker.section}[queue:{queue}b]\ntype = quorum")
    mgr.cli("reload", "--dry-run")
    assert broker.look(f"{queue}b") is None
    mgr.cli("reload")
    assert broker.ready(f"{queue}a") == broker.ready(f"{queue}b") == 0
    mgr.configure(f"{broker.section}[queue:{queue}c]")
    with Client.from_config(mgr.config) as client:
        client.publish(f"{queue}c", "x")
    assert broker.ready(f"{queue}c") == 1


def test_they_are_declared_once_the_broker_is_back(mgr, broker, proxy, queue):
    proxy.cut()
    mgr.start(f"{proxy.section}[queue:{queue}]")
    proxy.restore()
    wait_for(lambda: broker.look(queue))


def test_what_cannot_be_routed_is_kept_and_shown(mgr, broker, queue):
    mgr.start(f"{broker.section}[queue:{queue}]\nexchange = {queue}x\nrouting_key = paid")
    for key in ("paid", "payed"):
        mgr.cli("publish", key, key, "--exchange", f"{queue}x")
    warning = f"{queue}_AE holds 1 message that {queue}x could not route"
    wait_for(lambda: warning in mgr.cli("status").stdout)
    mgr.cli("queues", "move", f"{queue}_AE", queue)
    assert [body for _, body in broker.take(queue)] == [b"paid", b"payed"]


@pytest.mark.parametrize("spread", ["round_robin", "random"])
def test_copies_share_the_messages(client, broker, queue, spread):
    client.declare(Queue(queue, duplicate=3, spread=spread, exchange=queue, routing_key="k"))
    client.publish_many(queue, range(150))
    client.publish_many("k", range(150), exchange=queue)
    counts = [broker.ready(f"{queue}_{copy}") for copy in range(3)]
    assert sum(counts) == 300
    assert min(counts) >= (100 if spread == "round_robin" else 30)


def test_messages_with_one_key_stay_together_and_in_order(client, broker, queue):
    client.declare(Queue(queue, duplicate=4))
    client.publish_many(queue, range(200), key=lambda number: number % 10)
    for copy in range(4):
        expected = [n for n in range(200) if zlib.crc32(b"%d" % (n % 10)) % 4 == copy]
        assert [int(body) for _, body in broker.take(f"{queue}_{copy}")] == expected


@pytest.mark.parametrize(
    ("arguments", "keys", "difference"),
    [
        pytest.param({}, "type = quorum", "x-queue-type", marks=pytest.mark.needs_defaults),
        pytest.param(QUORUM, "", "x-queue-type = quorum", marks=pytest.mark.needs_defaults),
        (CLASSIC, "type = quorum", "x-queue-type = classic"),
        (QUORUM, "type = classic", "x-queue-type = quorum"),
        (CLASSIC | {"x-max-priority": 3}, "max_priority = 9", "= 3, but is defined with 9"),
    ],
)
def test_a_mismatch_is_explained_and_changes_nothing(
    mgr, broker, queue, arguments, keys, difference
):
    broker.declare(queue, **arguments)
    broker.publish(queue, ["precious"])
    mgr.configure(f"{broker.section}[queue:{queue}]\n{keys}")
    assert difference in str(mgr.check(code=None))
    mgr.start()
    (warning,) = mgr.status()["warnings"]
    assert difference in warning
    assert "amqp.ini:" in warning
    with Client.from_config(mgr.config) as client:
        with pytest.raises(Error, match=difference):
            client.declare()
        client.publish(queue, "still works")
    wait_for(lambda: broker.ready(queue) == 2)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_queue_that_another_client_declared_alike_is_no_mismatch(client, broker, queue, kind):
    broker.declare(queue, **{"x-queue-type": kind})
    client.declare(Queue(queue, type=kind))
    client.publish(queue, "x")
    wait_for(lambda: broker.ready(queue) == 1)


def test_an_exchange_with_no_alternate_is_left_so(client, broker, queue):
    broker.channel.exchange_declare(queue, durable=True)
    with pytest.raises(Error, match="set alternate_exchange = no"):
        client.declare(Queue(queue, exchange=queue))
    client.declare(Queue(queue, exchange=queue, alternate_exchange=False))
    client.publish(queue, "x", exchange=queue)
    assert broker.ready(queue) == 1


def test_a_queue_keeps_its_keys_when_another_delivers_to_it(client, broker, queue):
    client.declare(Queue(queue, max_priority=3), Queue(f"{queue}d", delay=5, deliver_to=queue))
    broker.declare(queue, **{"x-max-priority": 3, "x-queue-type": "classic"})
    assert broker.look(f"{queue}d")
