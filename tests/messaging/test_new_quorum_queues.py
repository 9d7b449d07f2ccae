"""The broker shows a quorum queue to other clients before it is ready for their messages."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from amqpmgr import Client, Queue
from amqpmgr.digests import digest
from amqpmgr.messaging import ladder
from tests.support.waiting import wait_for

CLIENTS, ROUNDS = 8, 30


@pytest.mark.parametrize("kind", ["fixed delay", "ladder"])
def test_clients_that_create_one_together_get_every_message_through(
    broker, queue, monkeypatch, kind
):
    def publish(number):
        time.sleep(number * 0.002)  # spread over the time that the broker takes to create it
        if kind == "ladder":
            clients[number].publish(queue, "x", delay=0.01)
        else:
            clients[number].declare(Queue(new, type="quorum", delay=0.01, deliver_to=queue))
            clients[number].publish(new, "x")

    broker.declare(queue)
    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [stack.enter_context(Client(broker.url)) for _ in range(CLIENTS)]
        for turn in range(ROUNDS):
            new = f"{queue}.{turn}.00"
            monkeypatch.setattr(ladder, "_PREFIX", new.removesuffix(".00"))
            stack.callback(broker.channel.queue_delete, new)
            list(pool.map(publish, range(CLIENTS)))
        wait_for(lambda: broker.ready(queue) == CLIENTS * ROUNDS)


def test_a_creator_that_froze_stops_nobody(broker, queue):
    broker.channel.queue_declare(f"amqpmgr.lock.{digest(queue.encode(), 8)}", exclusive=True)
    began = time.monotonic()
    with Client(broker.url, timeout=2) as client:
        client.declare(Queue(queue, type="quorum"))
    assert time.monotonic() - began >= 2, "it must have met the lock"
    assert broker.ready(queue) == 0


def test_a_user_who_may_touch_only_its_own_queues_can_create_one(rabbitmq, broker, queue):
    rabbitmq.control("add_user", queue, "secret")
    rabbitmq.control("set_permissions", queue, *[rf"^({queue}.*|amq\.default)$"] * 3)
    with Client(broker.url.replace("//", f"//{queue}:secret@")) as client:
        client.declare(Queue(queue, type="quorum"))
    assert broker.ready(queue) == 0
