"""The broker shows a quorum queue to other clients before it is ready for their messages."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from amqpmgr import Client, Queue
from amqpmgr.util.digests import digest
from tests.support.waiting import wait_for

CLIENTS, ROUNDS = 8, 30


def test_clients_that_create_one_together_get_every_message_through(broker, queue):
    def publish(number, name):
        time.sleep(number * 0.002)  # spread over the time that the broker takes to create it
        clients[number].declare(Queue(name, type="quorum", delay=0.01, deliver_to=queue))
        clients[number].publish(name, "x")

    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [stack.enter_context(Client(broker.url)) for _ in range(CLIENTS)]
        for name in (f"{queue}.{turn}" for turn in range(ROUNDS)):
            stack.callback(broker.channel.queue_delete, name)
            list(pool.map(publish, range(CLIENTS), [name] * CLIENTS))
        wait_for(lambda: broker.ready(queue) == CLIENTS * ROUNDS)


@pytest.mark.parametrize("name", ["amqpmgr.delay.v1.00", "amqpmgr.undelivered"])
def test_a_delay_waits_for_a_creator_but_not_for_ever(broker, queue, name):
    broker.declare(queue)
    broker.channel.queue_declare(f"amqpmgr.lock.{digest(name.encode(), 8)}", exclusive=True)
    began = time.monotonic()
    with Client(broker.url, timeout=2) as client:
        client.publish(queue, "x", delay=0.01)
    assert time.monotonic() - began >= 2
    wait_for(lambda: broker.ready(queue))


def test_a_user_who_may_touch_only_its_own_queues_can_create_one(rabbitmq, broker, queue):
    rabbitmq.control("add_user", queue, "secret")
    rabbitmq.control("set_permissions", queue, *[rf"^({queue}.*|amq\.default)$"] * 3)
    with Client(broker.url.replace("//", f"//{queue}:secret@")) as client:
        client.declare(Queue(queue, type="quorum"))
    assert broker.ready(queue) == 0
