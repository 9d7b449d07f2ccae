"""Whatever supervisorctl says last is what holds, however slow the command before it is."""

import xmlrpc.client

import pytest
from supervisor.xmlrpc import SupervisorTransport

from tests.support.scripts import SLOW_TO_STOP
from tests.support.waiting import wait_for
from tests.web.test_supervisorctl import ctl

CONFIG = """
    [unix_http_server]
    file = %(here)s/ctl.sock
    [supervisorctl]
    serverurl = unix://%(here)s/ctl.sock
    [program:slow]
    command = ./slow
    stopwaitsecs = 120
    [program:quick]
    command = sleep 600
    priority = 1
    [program:manual]
    command = sleep 600
    autostart = false
"""


@pytest.fixture
def supervisor(mgr):
    mgr.script("slow", SLOW_TO_STOP)
    mgr.start(CONFIG)
    transport = SupervisorTransport(None, None, f"unix://{mgr.folder}/ctl.sock")
    with xmlrpc.client.ServerProxy("http://127.0.0.1", transport) as server:
        yield server.supervisor


def release(mgr):
    """Lets the slow program go, and returns the states once its process has been replaced or not."""
    pid = mgr.processes()["slow"]["pid"]
    mgr.write("release", "")
    wait_for(lambda: mgr.processes()["slow"]["pid"] != pid)
    return mgr.states()


@pytest.mark.parametrize("earlier", ["reload", "reload of a changed command", "restart"])
def test_stop_all_overrides_a_restart_that_is_under_way(mgr, supervisor, earlier):
    if earlier == "reload of a changed command":
        mgr.configure(CONFIG.replace("./slow", "./slow again"))
    if earlier == "restart":
        mgr.call("restart", targets=["slow"], wait=False)
    else:
        assert ctl(mgr, "reload") == (0, "Restarted supervisord\n")
    wait_for(lambda: mgr.states()["slow"] == "stopping")
    stopped = {result["name"] for result in supervisor.stopAllProcesses(False)}
    assert release(mgr)["slow"] == "stopped"
    assert stopped == {"slow", "quick"}
    mgr.settle(0)


def test_a_start_after_a_reload_holds(mgr, supervisor):
    mgr.configure(CONFIG.replace("./slow", "./slow again"))
    before = mgr.pids()
    supervisor.restart()
    supervisor.startProcess("manual")
    wait_for(lambda: mgr.states()["slow"] == "stopping")
    release(mgr)
    wait_for(lambda: mgr.pids().get("quick", before["quick"]) != before["quick"])
    assert not mgr.settle(3).items() & before.items()
    assert [process["restarts"] for process in mgr.processes().values()] == [0, 1, 1]


def test_a_reload_starts_what_has_autostart_and_stops_the_rest(mgr, supervisor):
    mgr.write("release", "")
    mgr.cli("start", "manual")
    mgr.cli("stop", "quick")
    mgr.call("reload", restart_all=True)
    assert mgr.settle(2).keys() == {"quick", "slow"}


def test_start_calls_off_a_stop_that_waits_for_its_turn(mgr, supervisor):
    pid = mgr.pids()["quick"]
    supervisor.stopAllProcesses(False)
    assert ctl(mgr, "start quick")[1] == "quick: ERROR (already started)\n"
    release(mgr)
    wait_for(lambda: mgr.states()["slow"] == "stopped")
    assert mgr.pids() == {"quick": pid}


def test_stop_all_holds_back_an_autoscaled_pool_that_is_empty(mgr, broker, queue):
    broker.declare(queue)
    pool = f"[consumer:w]\nqueueName = {queue}\ncommand = sleep 600\nminprocs = 0\nmaxprocs = 2"
    mgr.start(f"{CONFIG.partition('[program')[0]}{broker.section}{pool}")
    assert mgr.states() == {}
    assert ctl(mgr, "stop all")[0] == 0
    assert mgr.states() == {"w:0": "stopped"}
