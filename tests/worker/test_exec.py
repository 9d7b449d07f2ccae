import json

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


def test_headers_that_do_not_fit_in_a_variable_are_in_a_file(mgr, broker, queue, start_exec):
    start_exec('echo "$AMQPMGR_HEADERS $AMQPMGR_HEADER_SKU"; cat "$AMQPMGR_HEADERS_FILE" > all')
    broker.publish(queue, "x", headers={"blob": (blob := b"\xff" * 45_000), "sku": 7})
    wait_for(lambda: mgr.processes()["w:0"]["stats"]["handled"] or broker.ready(f"{queue}.dead"))
    assert wait_for(lambda: mgr.log("w:0")) == '{"sku": 7} 7\n'
    assert json.loads(mgr.read("all")) == {"blob": str(blob), "sku": 7}


def test_a_nested_key_that_is_not_text_becomes_text(mgr, broker, queue, start_exec):
    start_exec('printf "%s\\n" "$AMQPMGR_HEADERS$AMQPMGR_HEADERS_FILE"')
    broker.publish(queue, "x", headers={"outer": [{b"\xff": "é"}]})
    assert wait_for(lambda: mgr.log("w:0")) == """{"outer": [{"b'\\\\xff'": "é"}]}\n"""


@pytest.mark.parametrize("depth", [0, 300])
def test_the_error_of_a_php_script_is_its_cause(mgr, broker, queue, start_exec, depth):
    mgr.write(
        "h.php",
        f"""
        <?php
        function charge($depth) {{ $depth ? charge($depth - 1) : throw new Exception("no card\\nfor 7"); }}
        charge({depth});
        """,
    )
    start_exec("exec php -d log_errors=1 -d error_log= h.php", "retries = 0")
    broker.publish(queue, "x")
    wait_for(lambda: broker.ready(f"{queue}.dead"))
    error = broker.take(f"{queue}.dead")[0][0].headers["amqpmgr-error"]
    assert error == "CommandFailed: exit 255: PHP Fatal error:  Uncaught Exception: no card"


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
