"""A publish that fails, or whose outcome is unknown, repeats no run and leaves a true record."""

import gzip
import json
import re
import signal
import time
from contextlib import suppress

import greenstalk
import pytest

from amqpmgr import Client, Hooks, PublishError
from amqpmgr.demo.servers import HOST, Beanstalkd
from tests.support.proxy import Proxy
from tests.support.waiting import freeze, wait_for

FAILS_UNTIL_FIXED = (
    "def handle(message):\n    open('fixed')\n    print('ran', message.body.decode())"
)


def jobs(mgr, **search):
    return mgr.call("jobs list", **search)["jobs"]


def states(mgr):
    return sorted(job["state"] for job in jobs(mgr))


def crons(mgr):
    return mgr.call("cron list")["crons"]


def make_crons_overdue(mgr):
    """Stops the daemon, and has the next one find that each cron has missed its tick."""
    wait_for(lambda: crons(mgr))
    mgr.cli("shutdown")
    entries = re.findall(r'\["cron",[^\t\n]*', mgr.read("state/journal.jsonl"))
    with (mgr.state / "journal.jsonl").open("a") as journal:
        for kind, name, fields in map(json.loads, entries):
            print(json.dumps([kind, name, fields | {"after": 1e9}]), file=journal)


def test_a_cron_publishes_once_through_an_alarm_and_a_restart(mgr, broker, queue, alarm):
    plain, recorded, task = names = [queue + kind for kind in ("plain", "recorded", "task")]
    for name in names:
        broker.declare(name)
    yearly = "schedule = @yearly\noverlap = yes"
    mgr.start(
        f"""{broker.section}
        [consumer:w]\nqueueName = {recorded}\nexec = cat\nautostart = no
        [cron:plain]\n{yearly}\nqueue = {plain}\nbody = x
        [cron:recorded]\n{yearly}\nqueue = {recorded}\nbody = x
        [cron:task]\n{yearly}\nqueue = {task}\ntask = t
        """
    )
    make_crons_overdue(mgr)
    alarm(True)
    for is_restart in (False, True):
        if is_restart:
            mgr.kill_daemon()
        mgr.start()
        wait_for(lambda: all("alarm" in str(cron["trouble"]) for cron in crons(mgr)))
    refusal, listed = mgr.cli("cron", "run", "plain", code=1).stderr, mgr.cli("cron", "list").stdout
    assert not any(cron["last_run"] for cron in crons(mgr))
    alarm(False)
    wait_for(lambda: all(cron["last_run"] and not cron["trouble"] for cron in crons(mgr)))
    assert [broker.ready(name) for name in names] == [1, 1, 1]
    assert "nothing was published" in refusal
    assert "plain is overdue: " in listed
    assert states(mgr) == ["PENDING"] * 2


def test_a_cron_waits_for_a_slow_confirm(mgr, rabbitmq, broker, queue):
    class Stalling(Proxy):
        """Holds back the broker's reply to the run, until the test lets it go."""

        def _relay(self, source, destination):
            with suppress(OSError):
                while data := source.recv(65536):
                    if b"the run" in data:
                        stalled.append(destination)
                    if source in stalled:
                        wait_for(lambda: is_released, timeout=60)
                    destination.sendall(data)

    stalled, is_released = [], False
    broker.declare(queue)
    with Stalling(rabbitmq.port) as proxy:
        keys = f"schedule = @yearly\noverlap = yes\nqueue = {queue}\nbody = the run"
        mgr.start(f"{proxy.section}[cron:c]\n{keys}")
        make_crons_overdue(mgr)
        mgr.start()
        trouble = wait_for(lambda: crons(mgr)[0]["trouble"])
        is_released = True
        wait_for(lambda: crons(mgr)[0]["last_run"])
        assert (broker.ready(queue), "may still arrive" in trouble) == (1, True)
        mgr.cli("shutdown")


def test_cron_list_says_that_the_broker_is_away(mgr, proxy, broker, queue):
    broker.declare(queue)
    mgr.start(f"{proxy.section}[cron:c]\nevery = 1\noverlap = yes\nqueue = {queue}")
    wait_for(lambda: crons(mgr)[0]["last_run"])
    proxy.cut()
    wait_for(lambda: "c is overdue: cannot reach" in mgr.cli("cron", "list").stdout)


@pytest.mark.parametrize("tube", ["default", "other"])
def test_no_job_is_sent_to_a_frozen_beanstalkd(tmp_path, tube):
    with Beanstalkd(tmp_path) as server:
        url = f"beanstalk://{HOST}:{server.port}"
        freeze(server)
        for _ in range(3):
            with Client(url, timeout=0.2) as client, pytest.raises(PublishError):
                client.publish(tube, "given up")
        server.send_signal(signal.SIGCONT)
        with Client(url) as client, greenstalk.Client((HOST, server.port)) as raw:
            client.publish(tube, "x")
            wait_for(lambda: raw.stats()["current-connections"] == 2)
            assert raw.stats()["total-jobs"] == 1


def test_a_retry_that_cannot_be_published_leaves_the_job_failed(
    mgr, start_worker, proxy, queue, either_store
):
    start_worker(FAILS_UNTIL_FIXED, f"retries = 0\n{either_store}", amqp=proxy.section)
    job_id = mgr.call("publish", queue=queue, body="x", unique="k")["id"]
    failed = wait_for(lambda: jobs(mgr, state="FAILURE"))
    mgr.cli("shutdown")
    proxy.cut()
    assert "cannot reach" in mgr.cli("jobs", "retry", job_id, code=1).stderr
    proxy.restore()
    mgr.write("fixed", "")
    mgr.start()
    assert jobs(mgr) == failed
    mgr.call("jobs retry", ids=[job_id])
    wait_for(lambda: states(mgr) == ["SUCCESS"])


def test_a_retry_of_several_names_those_that_were_published(mgr, start_worker, broker, queue):
    broker.declare(queue)
    start_worker(FAILS_UNTIL_FIXED, "record = yes\nautostart = no")
    revoked, waiting = (mgr.call("publish", queue=queue, body="x")["id"] for _ in range(2))
    mgr.call("jobs revoke", ids=[revoked])
    refusal = mgr.cli("jobs", "retry", revoked, waiting, code=1).stderr
    assert f"published {revoked} again, then: job {waiting} is PENDING" in refusal


def test_a_job_whose_publisher_died_is_lost_even_in_a_busy_queue(mgr, start_worker, broker, queue):
    broker.declare(queue)
    start_worker(FAILS_UNTIL_FIXED, "autostart = no")
    dying = f"""
        import os, amqpmgr
        class Dying(amqpmgr.Hooks):
            def before_publish(self, message): os._exit(0)
        amqpmgr.Client.from_config({str(mgr.config)!r}, hooks=[Dying]).publish("{queue}", "a", unique=1)
    """
    mgr.run(["python", mgr.write("dying.py", dying)])
    mgr.call("publish", queue=queue, body="b", unique=2)
    assert (states(mgr), broker.ready(queue)) == (["PENDING"] * 2, 1)
    wait_for(lambda: mgr.call("jobs retry", lost=True)["count"] == 1)
    assert [body for _, body in broker.take(queue)] == [b"b", b"a"]


def test_a_key_that_was_taken_under_a_wrong_clock_is_not_stuck(mgr, start_worker, broker, queue):
    broker.declare(queue)
    start_worker(FAILS_UNTIL_FIXED, "autostart = no")
    with Client.from_config(mgr.config) as client:
        job_id = client.publish(queue, "x", unique="k")
        broker.channel.queue_purge(queue)
        next_year = dict.fromkeys(("sent", "due", "updated"), time.time() + 365 * 86400)
        client._enqueuer.repository.store.put(job_id, next_year, {})
        assert client.publish(queue, "x", unique="k") == job_id
    assert broker.ready(queue) == 1


def test_a_purge_revokes_a_task_that_waits_behind_many_of_its_name(mgr, start_tasks, broker, queue):
    tasks = start_tasks("@task\ndef add(): pass", "autostart = no")
    purged = tasks.add.delay()
    for _ in range(60):
        tasks.add.apply_async(queue=f"{queue}b")
    mgr.call("queues purge", queue=queue)
    assert purged.state == "REVOKED"


@pytest.fixture
def tubes(mgr, tmp_path, queue):
    """A private beanstalkd, and a worker that records the jobs of one tube."""
    with Beanstalkd(tmp_path) as server:
        mgr.write("app.py", FAILS_UNTIL_FIXED)
        mgr.start(
            f"[beanstalk]\nport = {server.port}\n[consumer:w]\nqueueName = {queue}\nrecord = yes\n"
            "broker = beanstalk\nfunction = app:handle\nretries = 0"
        )
        yield server


@pytest.mark.parametrize("first", ["jobs", "dead"])
def test_a_failed_tube_job_runs_once_after_both_kinds_of_retry(mgr, tubes, queue, first):
    job_id = mgr.call("publish", queue=queue, body="x")["id"]
    wait_for(lambda: states(mgr) == ["FAILURE"])
    mgr.write("fixed", "")
    if first == "dead":
        mgr.cli("stop", "w")
        assert mgr.call("dead retry", queue=queue)["count"] == 1
    mgr.call("jobs retry", ids=[job_id])
    mgr.cli("start", "w")
    wait_for(lambda: jobs(mgr, state="SUCCESS"))
    mgr.call("dead retry", queue=queue)
    mgr.call("publish", queue=queue, body="last")
    wait_for(lambda: "ran last" in mgr.log("w:0"))
    assert (mgr.log("w:0").count("ran x"), len(jobs(mgr))) == (1, 2)


def test_a_tube_job_stays_failed_until_it_can_be_put(mgr, tubes, queue):
    job_id = mgr.call("publish", queue=queue, body="x")["id"]
    wait_for(lambda: states(mgr) == ["FAILURE"])
    tubes.stop()
    tubes.start()
    tubes.send_signal(signal.SIGUSR1)  # it drains, and so refuses every new job
    assert "draining" in mgr.cli("jobs", "retry", job_id, code=1).stderr
    assert states(mgr) == ["FAILURE"]
    tubes.stop()
    tubes.start()
    mgr.write("fixed", "")
    mgr.call("jobs retry", ids=[job_id])
    wait_for(lambda: states(mgr) == ["SUCCESS"])


def test_a_tube_job_that_is_being_put_is_not_lost(mgr, tubes, queue):
    class Retrying(Hooks):
        def before_publish(self, _message):
            counts.append(mgr.call("jobs retry", lost=True)["count"])

    counts = []
    with Client.from_config(mgr.config, hooks=[Retrying]) as client:
        client.publish(queue, "x")
    assert counts == [0]


def test_a_tube_job_can_be_revoked_while_beanstalkd_is_away(mgr, tubes, queue):
    job_id = mgr.call("publish", queue=queue, body="x", delay=600)["id"]
    mgr.cli("shutdown")
    tubes.stop()
    assert "revoked job" in mgr.cli("jobs", "revoke", job_id).stdout


def test_a_job_that_was_moved_to_another_tube_is_not_lost(mgr, tubes, queue):
    mgr.cli("stop", "w")
    mgr.write("amqp.ini", f"{mgr.read('amqp.ini')}\n[queue:other]\nbroker = beanstalk")
    mgr.cli("reload")
    mgr.call("publish", queue=queue, body="x")
    assert mgr.call("queues move", queue=queue, to="other")["count"] == 1
    assert mgr.call("jobs retry", lost=True)["count"] == 0
    assert [job["error"] for job in jobs(mgr)] == ["its message was moved to other"]


def test_a_compressed_job_can_be_retried(mgr, client, queue, start_worker):
    start_worker("def handle(m): open('fixed'); print('ran', m.data)", "record = yes\nretries = 0")
    labels = {"content_type": "application/json", "content_encoding": "gzip"}
    client.publish(queue, gzip.compress(b"[7]"), **labels)
    (job,) = wait_for(lambda: jobs(mgr, state="FAILURE"))
    mgr.write("fixed", "")
    mgr.call("jobs retry", ids=[job["id"]])
    wait_for(lambda: "ran [7]" in mgr.log("w:0"))
