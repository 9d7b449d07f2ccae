import pytest

from amqpmgr import RemoteError
from tests.support.instance import is_alive
from tests.support.waiting import wait_for


@pytest.fixture
def start_exec(mgr, broker, queue):
    def start(script, settings=""):
        mgr.script("job", script)
        keys = f"queueName = {queue}\nexec = ./job {{program}}\nretry_delay = 0\n{settings}"
        mgr.start(f"{broker.section}[consumer:w]\n{keys}")

    return start


def test_the_body_is_on_stdin_and_properties_are_in_the_environment(mgr, client, queue, start_exec):
    start_exec('echo "$1 $AMQPMGR_ATTEMPT $AMQPMGR_PRIORITY $AMQPMGR_HEADER_X_TRACE $(wc -c)"')
    client.publish(queue, b"\0" * 10**6, priority=3, headers={"x-trace": "$(touch hit); a\0b"})
    assert wait_for(lambda: mgr.log("w:0")) == "w 1 3 $(touch hit); ab 1000000\n"


def test_stdout_is_the_reply(client, queue, start_exec):
    start_exec(
        'read -r sku; [ "$sku" = 7 ] || { echo unknown >&2; exit 1; }; echo \'{"price": 3}\''
    )
    assert client.call(queue, 7) == {"price": 3}
    with pytest.raises(RemoteError, match="exit 1: unknown"):
        client.call(queue, 8)


@pytest.mark.parametrize(
    ("ending", "attempts", "error"),
    [("exit 65", 1, "exit 65: why"), ("exit 1", 4, "exit 1: why"), ("kill -9 $$", 4, "signal 9")],
)
def test_the_exit_status_decides(broker, queue, start_exec, ending, attempts, error):
    start_exec(f"echo why >&2; {ending}")
    broker.publish(queue, ["x" * 200_000])
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    headers = broker.take(f"{queue}.dead")[0][0].headers
    assert headers["amqpmgr-attempts"] == attempts
    assert error in headers["amqpmgr-error"]


def test_timeout_kills_the_command_with_its_children(mgr, broker, queue, start_exec):
    start_exec("sleep 600 & echo $! > pid; wait", "timeout = 1\nretries = 0")
    broker.publish(queue, "x")
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    wait_for(lambda: not is_alive(int(mgr.read("pid"))))
    assert mgr.processes()["w:0"]["restarts"] == 0


def test_a_stop_lets_the_command_finish(mgr, broker, queue, start_exec):
    start_exec("echo began; until [ -e release ]; do sleep 0.02; done; echo ended")
    broker.publish(queue, "x")
    wait_for(lambda: mgr.log("w:0"))
    stop = mgr.background("stop", "w")
    wait_for(lambda: mgr.states() == {"w:0": "stopping"})
    mgr.write("release", "")
    assert (stop.wait(), mgr.log("w:0"), broker.ready(queue)) == (0, "began\nended\n", 0)
