"""A daemon and its workers may be of different releases, and the daemon tells a worker everything."""

import json
import subprocess
import sys

import pytest

from tests.release import shop
from tests.release.record import given_to_worker
from tests.release.samples import changes, sample, sample_text
from tests.support.waiting import wait_for


@pytest.fixture
def released(mgr, vhost, redis_server, beanstalkd, queue):
    """What the release gave to each worker, with this test's folder, user and servers in it."""
    text = sample_text("workers.json", mgr.folder).replace(
        ".0.json", f".{mgr.folder.stat().st_uid}.json"
    )
    workers = json.loads(text.replace("crashes.0", f"crashes.{mgr.folder.stat().st_uid}"))
    for worker in workers.values():
        for values in worker["files"].values():
            if values.get("section") == "amqp":
                values |= {"port": vhost.port, "vhost": vhost.name}
            elif values.get("section") == "beanstalk":
                values["port"] = beanstalkd.port
            else:
                values["address"]["redis"]["port"] = redis_server.port
                values["address"]["prefix"] = queue
    return workers


@pytest.fixture
def config(vhost, redis_server, beanstalkd, queue):
    servers = f"{vhost.section}[beanstalk]\nport = {beanstalkd.port}\n"
    return servers + shop.jobs_section(redis_server.port, queue) + shop.WORKERS


def test_today_gives_a_worker_all_that_the_release_gave(mgr, released, config):
    def comparable(given):
        variables = given["variables"] | {"AMQPMGR_ID": "random"}
        parsed = {k: json.loads(v) for k, v in variables.items() if v.startswith("{")}
        return given | {"variables": variables | parsed}

    shop.start(mgr, config)
    for name, pid in mgr.pids().items():
        assert changes(comparable(released.pop(name)), comparable(given_to_worker(mgr, pid))) == []
    assert released == {}


def test_a_worker_of_today_follows_the_settings_of_the_release(mgr, vhost, released, config):
    """A daemon of the release starts such workers once the package is upgraded under it."""
    mgr.write("app.py", shop.APP)
    mgr.configure(config, shop.COMMON)
    given = released["orders:0"]
    for path, values in given["files"].items():
        mgr.write(path, json.dumps(values))

    def ask(*words):
        return json.loads(mgr.cli(*words, "--json").stdout)

    argv, environment = [sys.executable, *given["arguments"]], mgr.environment | given["variables"]
    with subprocess.Popen(argv, env=environment, cwd=mgr.folder) as worker:
        try:
            wait_for(lambda: "order.*" in str(vhost.topology()["bindings"]))
            for body in ("good", "bad"):
                mgr.cli("publish", "order.paid", body, "--exchange", "shop")
            (letter,) = wait_for(lambda: ask("dead", "list", "orders")["messages"])
        finally:
            worker.terminate()
    assert worker.returncode == 0
    assert (letter["body"], letter["attempts"], letter["process"]) == ("bad", 2, "web1/orders:0")
    assert shop.done(mgr) == ["good"]
    assert sorted(job["state"] for job in ask("jobs", "list")["jobs"]) == ["FAILURE", "SUCCESS"]
    vhost.declare(sample("topology.json"))  # it has declared `orders` as the settings define it
