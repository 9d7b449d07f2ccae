"""A Redis that is full, is flushed, has had a wrong clock, or is a cluster."""

import multiprocessing
import time
from contextlib import ExitStack, closing

import pytest
import redis

from amqpmgr import RemoteError
from amqpmgr.config.jobs import StoreAddress
from amqpmgr.config.servers import Redis
from amqpmgr.demo.servers import HOST, RedisServer, free_port
from amqpmgr.jobs.stores.base import open_store
from amqpmgr.transports.base import Address
from amqpmgr.util.errors import ServerError
from tests.support.waiting import wait_for

YEAR = 365 * 86400


@pytest.fixture
def raw(own_redis):
    with redis.Redis(HOST, own_redis.port) as client:
        yield client


@pytest.fixture
def store(own_redis):
    with closing(open_store(StoreAddress("", Redis(port=own_redis.port)))) as opened:
        yield opened


def test_a_new_process_reads_and_prunes_a_full_redis(mgr, own_redis, raw, store):
    store.put("old", {"name": "n", "state": "SUCCESS", "updated": 1, "seconds": 1}, {})
    store.put(
        "orphan", {"name": "n", "state": "STARTED", "updated": time.time(), "owner": "x.1"}, {}
    )
    raw.config_set("maxmemory", 1)
    with pytest.raises(ServerError, match="maxmemory"):
        store.put("new", {"name": "n", "state": "PENDING", "updated": 1}, {})
    mgr.configure(own_redis.sections)
    listed = mgr.cli("jobs", "list").stdout
    assert ("SUCCESS" in listed, "RETRY" in listed) == (True, True)
    mgr.start()
    wait_for(lambda: [job["id"] for job in mgr.call("jobs list")["jobs"]] == ["orphan"])


def test_a_transport_is_read_from_a_full_redis(own_redis, raw):
    with Address(Redis(port=own_redis.port), "q").connect() as transport:
        transport.send([b"a", b"b"])
        raw.config_set("maxmemory", 1)
        assert [item for _ in range(3) for item in transport.receive(wait=False)] == [b"a", b"b"]


def test_jobs_end_in_a_redis_that_was_flushed_while_they_ran(mgr, start_tasks, own_redis, raw):
    source = """
        @task(retries=0)
        def fail(n): note("began"); hold(); open("fixed")
        @task(retries=1, retry_delay=600)
        def again(): note("began"); hold(); raise ValueError
        @task
        def succeed(): note("began"); hold(); return 7
    """
    tasks = start_tasks(source, "threads = 3", own_redis.sections)
    failed, retried, succeeded = tasks.fail.delay(5), tasks.again.delay(), tasks.succeed.delay()
    wait_for(lambda: mgr.read("notes").count("began") == 3)
    raw.flushall()
    mgr.write("release", "")
    wait_for(lambda: (failed.state, retried.state) == ("FAILURE", "RETRY"))
    with pytest.raises(RemoteError, match="FileNotFoundError"):
        failed.get(0)
    assert succeeded.get(30) == 7
    assert {job["name"] for job in mgr.call("jobs list")["jobs"]} == {"fail", "again", "succeed"}
    mgr.write("fixed", "")
    mgr.call("jobs retry", ids=[failed.id])
    assert failed.get(30) is None


def test_a_turn_that_was_given_under_a_wrong_clock_stops_nothing(raw, store):
    raw.set("amqpmgr:turn:n", time.time() + YEAR, ex=YEAR)
    wait_for(lambda: store.reserve("n", 0.2, 0) == 0, timeout=10)


def test_a_lease_that_was_taken_under_a_wrong_clock_ends(raw, store):
    raw.zadd("amqpmgr:leases:n", {"dead.1": time.time() + YEAR})
    wait_for(lambda: store.acquire_lease("n", "live.1", 0.2, 1), timeout=10)


class ClusterNode(RedisServer):
    def _launch(self):
        self.bus_port = free_port()
        options = ["--cluster-enabled", "yes", "--cluster-port", self.bus_port, "--save", ""]
        self._run(["redis-server", "--bind", HOST, "--port", self.port, *options])


@pytest.fixture
def start_cluster(tmp_path):
    def start(size):
        nodes = [stack.enter_context(ClusterNode(tmp_path / str(n))) for n in range(size)]
        clients = [stack.enter_context(redis.Redis(HOST, node.port)) for node in nodes]
        for number, client in enumerate(clients):
            first, end = (16384 * n // size for n in (number, number + 1))
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            client.execute_command("CLUSTER", "MEET", HOST, nodes[0].port, nodes[0].bus_port)
        wait_for(lambda: all(c.cluster("INFO")["cluster_state"] == "ok" for c in clients))
        return [Redis(port=node.port) for node in nodes]

    with ExitStack() as stack:
        yield start


def test_a_cluster_of_several_shards_is_refused_by_name(start_cluster):
    servers = start_cluster(2)
    for server in (*servers, Redis(port=servers[0].port, db=1)):
        with pytest.raises(ServerError, match="Redis Cluster is not supported"):
            open_store(StoreAddress("", server)).put("a", {"name": "n", "state": "PENDING"}, {})
        with pytest.raises(ServerError, match="Redis Cluster is not supported"):
            Address(server, "q").connect().send([b"x"])


def test_a_cluster_of_one_shard_works(start_cluster):
    (server,) = start_cluster(1)
    with closing(open_store(StoreAddress("", server))) as store:
        assert store.put("a", {"name": "n", "state": "PENDING", "updated": 1, "key": "k"}, {})
        assert (store.find("k"), store.acquire_lease("n", "p.1", 60, 1), len(store.totals())) == (
            "a",
            1,
            1,
        )
    with Address(server, "q").connect() as transport:
        transport.send([b"x"])
        assert transport.receive(wait=False) == [b"x"]


def test_a_connection_that_the_server_has_closed_is_not_used(own_redis, store):
    store.holders("n")
    own_redis.stop()
    own_redis.start()
    assert store.holders("n") == set()


def test_a_fork_leaves_the_connections_of_its_parent_alone(raw, store):
    def scripts_connections():
        return {each["id"] for each in raw.client_list() if each["cmd"] == "evalsha"}

    def in_fork():
        store.holders("n")
        assert len(scripts_connections()) == 2
        store.close()

    store.holders("n")
    before = scripts_connections()
    fork = multiprocessing.get_context("fork").Process(target=in_fork)
    fork.start()
    fork.join()
    store.holders("n")
    assert fork.exitcode == 0
    wait_for(lambda: scripts_connections() == before)
