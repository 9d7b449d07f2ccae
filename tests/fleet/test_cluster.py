import itertools
import threading
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from amqpmgr import App, Error
from amqpmgr.demo.servers import HOST
from tests.fleet.conftest import leader, states
from tests.support.cluster import rabbitmq_cluster
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

# The kernel frees a lock when its holder dies, so the locks show who really runs.
TASKS = """
    import fcntl, os, time
    from amqpmgr import App

    app = App.from_config("amqp.ini")

    def note(*words):
        with open(os.environ["SHARED"] + "/notes", "a") as notes:
            notes.write(" ".join(map(str, (os.environ["AMQPMGR_NODE"], *words))) + "\\n")

    @app.task(name="work", max_concurrent=2)
    def work(number):
        for slot in range(2):
            with open(os.environ["SHARED"] + f"/slot{slot}", "w") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                time.sleep(0.1)
                note("slot", slot)
                return note("work", number)
        note("exceeded", number)

    @app.task(name="tick", bind=True)
    def tick(self):
        note("tick", self.request.id.split("-")[-1])
"""
CONFIG = """
    [jobs]\nstore = redis\nprefix = {prefix}\nlease = 5
    [queue:default]\ntype = quorum
    [consumer:w]\nqueueName = default\nfunction = tasks:app\nnumprocs = 2\nretries = 99
    environment = SHARED={shared}
    [cron:tick]\nevery = 1\noverlap = yes\ntask = tick
"""
LONG = 90


def servers(amqp_ports, redis_port):
    hosts = ", ".join(f"{HOST}:{port}" for port in amqp_ports)
    return f"[amqp]\nhost = {hosts}\nheartbeat = 5\n[redis]\nport = {redis_port}\n"


class Producer(threading.Thread):
    def __init__(self, config):
        super().__init__(daemon=True)
        self.app, self.confirmed, self.done = App.from_config(config), set(), threading.Event()

    def run(self):
        for number in itertools.takewhile(lambda _: not self.done.wait(0.1), itertools.count()):
            with suppress(Error, TimeoutError):
                self.app.send_task("work", [number])
                self.confirmed.add(number)


@pytest.mark.cluster
@pytest.mark.timeout(900)
def test_a_fleet_loses_a_broker_node_its_leader_and_a_link(
    start_fleet, redis_server, queue, tmp_path
):
    (notes := tmp_path / "notes").touch()

    def noted(kind, node=None):
        lines = map(str.split, notes.read_text().splitlines())
        return [int(n) for by, what, n in lines if what == kind and node in (None, by)]

    def await_progress(node):
        work, ticks = len(noted("work", node)), len(noted("tick"))
        wait_for(lambda: len(noted("work", node)) > work + 20, LONG)
        wait_for(lambda: len(noted("tick")) > ticks + 5, LONG)

    with (
        rabbitmq_cluster(tmp_path, 3) as brokers,
        Proxy(brokers[1].port) as to_broker,
        Proxy(redis_server.port) as to_redis,
    ):
        direct = servers([broker.port for broker in brokers], redis_server.port)
        config = CONFIG.format(prefix=queue, shared=tmp_path)
        relayed = servers([to_broker.port], to_redis.port)
        fleet = start_fleet(config, files={"tasks.py": TASKS}, a=direct, b=direct, c=relayed)
        a, _, c = fleet
        (producer := Producer(a.config)).start()
        await_progress("a")

        brokers[0].stop()  # it leads the queues, and has the connections of a and b
        await_progress("a")
        wait_for(lambda: all(states(n) == dict.fromkeys("abc", "up") for n in fleet), LONG)
        if wait_for(lambda: leader(a)) == "c":  # it has not had to reconnect
            to_broker.cut()
            to_broker.restore()
            wait_for(lambda: leader(a) in ("a", "b"), LONG)

        doomed, survivor = "ab" if wait_for(lambda: leader(a)) == "a" else "ba"
        for process in (machine := fleet["ab".index(doomed)]).marked():
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        assert not machine.close()
        await_progress("c")

        workers, watcher = c.pids(), fleet["ab".index(survivor)]
        to_broker.cut()
        to_redis.cut()
        wait_for(lambda: states(watcher)["c"] == "lost", LONG)
        await_progress(survivor)
        assert c.pids().keys() == workers.keys()
        to_broker.restore()
        to_redis.restore()
        wait_for(lambda: states(watcher) == {doomed: "lost", survivor: "up", "c": "up"}, LONG)
        await_progress("c")

        producer.done.set()
        producer.join()
        wait_for(lambda: producer.confirmed <= set(noted("work")), LONG)
        first, last = min(noted("tick")), max(noted("tick"))
        wait_for(lambda: set(range(first, last)) <= set(noted("tick")), LONG)
        assert (noted("exceeded"), set(noted("slot"))) == ([], {0, 1})
        # A worker may be lost between its work and its record, and only that repeats a tick.
        for tick, runs in Counter(noted("tick")).items():
            is_lost_with_a_worker = tick in noted("tick", doomed)[-2:] + noted("tick", "c")
            assert runs == 1 or is_lost_with_a_worker
            assert runs <= watcher.call("jobs show", id=f"cron-tick-{tick}")["job"]["attempts"]
