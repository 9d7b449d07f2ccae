import itertools
import multiprocessing
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from amqpmgr import Client, Hooks, PublishError, Queue
from amqpmgr.demo.servers import free_port
from tests.support.broker import refusing_beyond
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for


def test_bodies_are_plain_and_persistent(client, broker, queue):
    broker.declare(queue)
    ids = [client.publish(queue, body) for body in (b"\xff", "é", {"id": 1})]
    assert [
        (body, p.content_type, p.delivery_mode, p.message_id, p.headers)
        for p, body in broker.take(queue)
    ] == [
        (b"\xff", None, 2, ids[0], None),
        ("é".encode(), "text/plain", 2, ids[1], None),
        (b'{"id":1}', "application/json", 2, ids[2], None),
    ]
    assert len(set(ids)) == 3


def test_confirms_and_persistence_can_be_turned_off(broker, queue):
    broker.declare(queue)
    with Client(broker.url, confirm=False, persistent=False) as client:
        client.publish("absent", "nobody is told")
        assert client.publish_many(queue, range(2000)) == 2000
    wait_for(lambda: broker.ready(queue) == 2000)
    assert broker.channel.basic_get(queue, auto_ack=True)[1].delivery_mode == 1


def test_each_confirm_of_several_batches_is_matched_to_its_message(client, broker, queue):
    broker.declare(queue)
    client.declare(Queue(f"{queue}x", duplicate=3))
    broker.channel.queue_delete(f"{queue}x_2")
    broker.declare(f"{queue}x_2", **refusing_beyond(0))
    for size in (1500, 1, 700):
        assert client.publish_many(queue, range(size)) == size
        items = range(1000, 1000 + size + 9)
        with pytest.raises(PublishError) as caught:
            client.publish_many(f"{queue}x", items, key=lambda item: item)
        expected = {at: n for at, n in enumerate(items) if zlib.crc32(b"%d" % n) % 3 == 2}
        error = caught.value
        assert (error.refused, error.unroutable, error.unknown) == (expected, {}, {})
        assert error.confirmed == len(items) - len(expected)


def test_the_error_says_which_were_unroutable(client, broker, queue):
    client.declare(Queue(queue, duplicate=2))
    broker.channel.queue_delete(f"{queue}_1")
    with pytest.raises(PublishError, match=f"no queue named {queue}_1") as caught:
        client.publish_many(queue, ["a", "d", "d", "a"], key=str)
    assert caught.value.unroutable == {0: "a", 3: "a"}
    client.publish(queue, "a", key="a")  # it has been declared again
    assert broker.ready(f"{queue}_1") == 1


def test_a_cut_in_a_batch_accounts_for_every_message(broker, proxy, queue):
    def bodies():
        for number in range(5000):
            if number == 3000:
                proxy.cut()
            yield number

    broker.declare(queue)
    with Client(proxy.url) as client, pytest.raises(PublishError) as caught:
        client.publish_many(queue, bodies())
    error, unsent = caught.value, list(caught.value.unsent)
    assert error.unknown
    assert error.confirmed + len(error.unknown) + len(unsent) == 5000
    safe = set(range(5000)) - set(error.unknown.values()) - set(unsent)
    assert safe <= {int(body) for _, body in broker.take(queue)}


def test_a_bad_body_says_how_far_the_batch_got(client, broker, queue):
    broker.declare(queue)
    with pytest.raises(TypeError) as caught:
        client.publish_many(queue, [1, 2, object(), 4])
    assert caught.value.__notes__ == ["the 2 messages before this were published"]
    assert broker.ready(queue) == 2


def test_an_endless_stream_to_nowhere_ends(client):
    with pytest.raises(PublishError, match="no queue named absent"):
        client.publish_many("absent", itertools.count())


def test_one_client_serves_threads_and_forks(client, broker, queue):
    def publish(first):
        client.publish_many(queue, range(first, first + 100))

    broker.declare(queue)
    publish(0)
    forks = [
        multiprocessing.get_context("fork").Process(target=publish, args=[n]) for n in (100, 200)
    ]
    for fork in forks:
        fork.start()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(publish, range(300, 1900, 100)))
    for fork in forks:
        fork.join()
    publish(1900)
    taken = broker.take(queue)
    assert sorted(int(body) for _, body in taken) == list(range(2000))
    assert len({properties.message_id for properties, _ in taken}) == 2000


def test_it_reconnects_and_fails_over(broker, proxy, queue):
    broker.declare(queue)
    with Proxy(broker.port) as second, Client(f"{proxy.url},127.0.0.1:{second.port}") as client:
        client.publish(queue, "a")
        proxy.cut()
        client.publish(queue, "b")
        second.cut()
        proxy.restore()
        client.publish(queue, "c")
    assert [body for _, body in broker.take(queue)] == [b"a", b"b", b"c"]


def test_no_broker_is_an_error_that_keeps_the_password_to_itself():
    with pytest.raises(PublishError, match="connection refused") as caught:
        Client(f"amqp://me:hunter2@127.0.0.1:{free_port()}").publish("q", "body")
    assert "hunter2" not in str(caught.value)
    assert list(caught.value.unsent) == ["body"]


def test_a_blocked_broker_gives_a_timeout(broker, queue, alarm):
    broker.declare(queue)
    alarm(True)
    with Client(broker.url, timeout=1) as client:
        with pytest.raises(TimeoutError, match="memory or disk alarm") as caught:
            client.publish_many(queue, itertools.repeat("x"))
        assert caught.value.unknown
    alarm(False)
    with Client(broker.url) as client:
        client.publish(queue, "after")


def test_hooks_see_each_step(broker, queue):
    class Recorder(Hooks):
        def before_publish(self, message):
            message.headers["trace"] = "7"

        def after_publish(self, message):
            seen.append("sent")
            raise RuntimeError("changes nothing")

        def on_confirm(self, message):
            seen.append(message.data)

        def on_refusal(self, message, reason):
            seen.append((message.data, reason))

    seen = []
    broker.declare(queue)
    with Client(broker.url, hooks=[Recorder]) as client:
        client.publish(queue, "a")
        with pytest.raises(PublishError):
            client.publish("absent", "b")
    assert seen == ["sent", "a", "sent", ("b", "unroutable")]
    assert broker.take(queue)[0][0].headers == {"trace": "7"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dealy": 1}, "did you mean delay"),
        ({"delay": float("nan")}, "60 days at most"),
        ({"delay": 61 * 86400}, "60 days at most"),
        ({"priority": 256}, "from 0 to 255"),
        ({"ttr": 5}, "ttr is for a tube"),
        ({"serializer": "yaml"}, "one of json, msgpack, php, pickle"),
        ({"headers": {"a": object()}}, "cannot carry the value of header a"),
        ({"headers": {"a": "x" * 200_000}}, "100 KiB at most"),
        ({"headers": {"CC": "q"}}, "must be a list"),
        ({"exchange": "x" * 256}, "at most 255 bytes"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_sent(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Client(f"amqp://127.0.0.1:{free_port()}").publish("q", "body", **options)
