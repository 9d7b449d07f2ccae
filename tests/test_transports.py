"""One contract, for every transport."""

import signal

import pytest

from amqpmgr.config.servers import Amqp, Beanstalk, Redis
from amqpmgr.demo.servers import free_port
from amqpmgr.transports.base import MAX_WAITING, Address
from amqpmgr.util.errors import ServerError
from tests.support.waiting import freeze, wait_for

SETTINGS = {"amqp": Amqp, "redis": Redis, "beanstalk": Beanstalk}

pytestmark = pytest.mark.parametrize("back_end", SETTINGS)


@pytest.fixture
def address(back_end, server_for, queue):
    return Address(SETTINGS[back_end](port=server_for(back_end).port), queue)


def receive(transport, count):
    items = []
    wait_for(lambda: items.extend(transport.receive(wait=True)) or len(items) >= count)
    return items


def test_items_arrive_once_in_order_and_unchanged(address):
    items = [b"%d\r\n\x00\xff" % number for number in range(1200)]
    with address.connect() as sender, address.connect() as receiver:
        sender.send(items[:700])
        sender.send(items[700:])
        assert receive(receiver, 1200) == items
    with address.connect() as receiver:
        assert receiver.receive(wait=True) == []


def test_queues_do_not_mix(address):
    other = address._replace(queue=f"{address.queue}.other")
    with address.connect() as first, other.connect() as second:
        first.send([b"first"])
        second.send([b"second"])
        assert (receive(first, 1), receive(second, 1)) == ([b"first"], [b"second"])


def test_an_unread_queue_is_bounded(address):
    with address.connect() as transport:
        transport.send([b"x"] * (MAX_WAITING + 50))
        assert len(receive(transport, MAX_WAITING)) == MAX_WAITING
        assert transport.receive(wait=True) == []


def test_a_missing_server_is_an_error_that_names_it(back_end):
    port = free_port()
    with pytest.raises(ServerError, match=f"127.0.0.1:{port}: connection refused"):
        Address(SETTINGS[back_end](port=port), "q").connect()


def test_a_frozen_server_is_an_error_and_no_hang(back_end, server_for, address):
    with address.connect() as transport:
        freeze(server_for(back_end))
        try:
            with pytest.raises(ServerError):
                transport.send([b"x"])
        finally:
            server_for(back_end).send_signal(signal.SIGCONT)
