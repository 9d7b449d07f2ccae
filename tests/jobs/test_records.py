"""Plain consumers that opt in, and unique keys."""

import json
import multiprocessing
import os
import signal

import greenstalk
import pytest

from amqpmgr import Client, Hooks, PublishError
from amqpmgr.demo.servers import HOST, Beanstalkd
from tests.support.instance import ROOT
from tests.support.scripts import NAPPER
from tests.support.waiting import wait_for


def jobs(mgr, **search):
    return mgr.call("jobs list", **search)["jobs"]


def states(mgr):
    return sorted(job["state"] for job in jobs(mgr))


@pytest.fixture
def producer(mgr):
    clients = []
    yield lambda **options: clients.append(Client.from_config(mgr.config, **options)) or clients[-1]
    for client in clients:
        client.close()


def test_messages_from_anywhere_get_one_record_each(mgr, start_worker, broker, queue):
    start_worker(NAPPER, "record = yes\nretries = 1\nretry_delay = 0.01")
    broker.publish(queue, ["0", "0", "bad"], message_id="same")
    ours = json.loads(mgr.cli("publish", queue, "0", "--json").stdout)["id"]
    wait_for(lambda: states(mgr) == ["FAILURE", *["SUCCESS"] * 3])
    (failed,) = jobs(mgr, state="FAILURE")
    assert (failed["arguments"], failed["attempts"], failed["name"]) == ("bad", 2, queue)
    assert ours in [job["id"] for job in jobs(mgr)]


def test_a_job_with_no_room_for_a_retry_has_failed(mgr, start_worker, broker, queue):
    start_worker(NAPPER, "record = yes")
    broker.publish(queue, ["bad"], headers={"large": "x" * 130_500})
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    assert "too large for a retry" in mgr.log("w:0")
    assert states(mgr) == ["FAILURE"]


def test_a_redelivered_message_keeps_its_record(mgr, start_worker, broker, queue):
    start_worker(NAPPER, "record = yes")
    broker.publish(queue, ["hold"])
    wait_for(lambda: states(mgr) == ["STARTED"])
    os.kill(mgr.pids()["w:0"], signal.SIGKILL)
    wait_for(lambda: mgr.log("w:0").count("began") == 2)
    mgr.write("release", "")
    wait_for(lambda: states(mgr) == ["SUCCESS"])


def test_a_tube_job_that_its_server_lost_is_put_again(mgr, tmp_path, producer, queue):
    with Beanstalkd(tmp_path) as server:
        mgr.start(
            f"[beanstalk]\nport = {server.port}\n[consumer:w]\nqueueName = {queue}\nrecord = yes\n"
            "broker = beanstalk\nexec = sh -c 'cat >> ran'\nautostart = no"
        )
        client = producer()
        assert client.publish_many(queue, ["a", "b"]) == 2
        assert client.cancel(queue, client.publish(queue, "x"))
        assert mgr.call("jobs retry", lost=True)["count"] == 0
        server.stop()
        server.start()
        with greenstalk.Client((HOST, server.port), use=queue) as stranger:
            stranger.put("c")  # gets the number that `a` had
        assert "put 2 lost jobs again" in mgr.cli("jobs", "retry", "--lost").stdout
        mgr.cli("start", "w")
        wait_for(lambda: states(mgr) == ["REVOKED", *["SUCCESS"] * 3])
        assert sorted(mgr.read("ran")) == list("abc")


def test_a_running_command_is_terminated(mgr, broker, queue):
    mgr.start(f"{broker.section}[consumer:w]\nqueueName = {queue}\nexec = sleep 600\nrecord = yes")
    job_id = mgr.call("publish", queue=queue, body="x")["id"]
    wait_for(lambda: states(mgr) == ["STARTED"])
    mgr.call("jobs revoke", ids=[job_id], terminate=True)
    wait_for(lambda: states(mgr) == ["REVOKED"])
    assert "sleep" not in [process.name() for process in mgr.marked()]


def race(config, queue, barrier, ids):
    with Client.from_config(config) as client:
        barrier.wait()
        ids.put(client.publish(queue, "0", unique="order-7"))


def test_twenty_processes_racing_on_one_key_make_one_job(
    mgr, start_worker, broker, queue, either_store
):
    start_worker(NAPPER, f"autostart = no\n{either_store}")
    broker.declare(queue)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["amqpmgr.client.client", __name__])
    barrier, ids = context.Barrier(20), context.Queue()
    racers = [
        context.Process(target=race, args=(mgr.config, queue, barrier, ids)) for _ in range(20)
    ]
    for racer in racers:
        racer.start()
    (first,) = {ids.get(timeout=60) for _ in racers}
    for racer in racers:
        racer.join()
    assert len(jobs(mgr)) == 1
    with Client.from_config(mgr.config) as client:
        job = client._enqueuer.repository.get(first)
    # A publisher that is starved for 5 s is taken for dead, and the next one sends a copy.
    assert broker.ready(queue) == 1 or job.sent - job.created >= 5
    assert (
        f"job {first} has that key" in mgr.cli("publish", queue, "0", "--unique", "order-7").stdout
    )
    mgr.cli("start", "w")
    wait_for(lambda: states(mgr) == ["SUCCESS"])
    assert mgr.call("publish", queue=queue, body="0", unique="order-7")["duplicate"] is False


class Dying(Hooks):
    def before_publish(self, _message):
        os._exit(1)


def die_while_publishing(config, queue):
    Client.from_config(config, hooks=[Dying]).publish(queue, "0", unique="k")


def test_the_next_publisher_finishes_what_a_dead_one_began(mgr, start_worker, producer, queue):
    start_worker(NAPPER)
    context = multiprocessing.get_context("forkserver")
    (dying := context.Process(target=die_while_publishing, args=(mgr.config, queue))).start()
    dying.join()
    (begun,) = jobs(mgr)
    assert producer().publish(queue, "0", unique="k") == begun["id"]
    wait_for(lambda: states(mgr) == ["SUCCESS"])


def test_a_purged_message_or_a_failed_publish_leaves_no_key_stuck(
    mgr, start_worker, producer, broker, queue
):
    start_worker(NAPPER, "autostart = no")
    client = producer()
    with pytest.raises(PublishError):
        client.publish(queue, "0", unique="k")
    broker.declare(queue)
    job_id = client.publish(queue, "0", unique="k")
    broker.channel.queue_purge(queue)
    client._enqueuer.repository.store.put(job_id, {"sent": 1, "due": 1}, {})  # as if long ago
    assert client.publish(queue, "0", unique="k") == job_id
    mgr.cli("start", "w")
    wait_for(lambda: states(mgr) == ["REVOKED", "SUCCESS"])


def test_a_key_that_nothing_would_free_is_refused(mgr, broker, queue):
    mgr.configure(f"{broker.section}[consumer:w]\nqueueName = {queue}\ncommand = sleep 600")
    assert "nothing would free" in mgr.cli("publish", queue, "x", "--unique", "k", code=2).stderr


def test_the_php_example(mgr, start_worker, broker, queue):
    start_worker(NAPPER, "autostart = no")
    broker.declare(queue)
    argv = ["php", str(ROOT / "examples" / "unique.php"), str(mgr.socket), queue, "7"]
    first, second = (mgr.run(argv).stdout.split() for _ in range(2))
    assert (first[0], second[0], first[-1]) == ("queued", "already", second[-1])
    assert len(jobs(mgr)) == 1


@pytest.mark.parametrize("server", ["amqp", "beanstalk"])
def test_a_purge_revokes_its_jobs(mgr, start_worker, broker, beanstalkd, queue, server):
    broker.declare(queue)
    tubes = f"[beanstalk]\nport = {beanstalkd.port}"
    start_worker(NAPPER, f"autostart = no\nrecord = yes\nbroker = {server}\n{tubes}")
    for key in "abc":
        mgr.call("publish", queue=queue, body="0", unique=key)
    mgr.call("queues purge", queue=queue, limit=1)
    assert states(mgr) == ["PENDING", "PENDING", "REVOKED"]
    mgr.call("queues purge", queue=queue)
    assert states(mgr) == ["REVOKED"] * 3
    assert mgr.call("publish", queue=queue, body="0", unique="c")["duplicate"] is False


def test_a_revoked_job_outlasts_keep(mgr, start_worker, broker, queue):
    broker.declare(queue)
    start_worker(NAPPER, "autostart = no\nrecord = yes\n[jobs]\nkeep = 0")
    revoked, lost = (mgr.call("publish", queue=queue, body=body)["id"] for body in ("0.01", "0"))
    mgr.call("jobs revoke", ids=[revoked])
    with Client.from_config(mgr.config) as client:
        client._enqueuer.repository.store.put(lost, {"state": "FAILURE"}, {})
    wait_for(lambda: "FAILURE" not in states(mgr))
    mgr.cli("start", "w")
    wait_for(lambda: "ended" in mgr.log("w:0"))
    assert mgr.log("w:0").count("began") == 1


def test_a_job_that_was_acked_early_fails_with_its_worker(mgr, start_worker, broker, queue):
    start_worker(NAPPER, "record = yes\nno_ack = yes")
    broker.publish(queue, ["hold"])
    wait_for(lambda: states(mgr) == ["STARTED"])
    os.kill(mgr.pids()["w:0"], signal.SIGKILL)
    wait_for(lambda: states(mgr) == ["FAILURE"])


def test_a_job_that_cannot_be_interrupted_is_started_until_its_process_ends(
    mgr, start_worker, queue
):
    start_worker(NAPPER, "record = yes\nthreads = 2")
    stuck = mgr.call("publish", queue=queue, body="600", unique="k")["id"]
    mgr.call("publish", queue=queue, body="hold")
    wait_for(lambda: states(mgr) == ["STARTED"] * 2)
    mgr.call("jobs revoke", ids=[stuck], terminate=True)
    wait_for(lambda: "cannot be interrupted" in mgr.log("w:0"))
    assert mgr.call("publish", queue=queue, body="0", unique="k")["id"] == stuck
    mgr.write("release", "")
    wait_for(lambda: states(mgr) == ["REVOKED", "SUCCESS"])


@pytest.mark.parametrize("pattern", ["jobs.sqlite", "*"])
def test_a_deleted_store_is_made_again_for_all(mgr, start_worker, queue, pattern):
    start_worker(NAPPER, "record = yes")
    for _ in range(2):
        mgr.call("publish", queue=queue, body="0")
        wait_for(lambda: states(mgr) == ["SUCCESS"])
        for file in list((mgr.state / "jobs").glob(pattern)):
            file.unlink()
        wait_for(lambda: "no jobs" in mgr.cli("jobs", "list", code=None).stdout)
