import json

import pytest

from amqpmgr.demo.servers import free_port
from tests.support.scripts import PRINTER, yii
from tests.support.waiting import wait_for


def ask(mgr, *words, code=0):
    return json.loads(mgr.cli("broker", *words, "--json", code=code).stdout)


def test_health_shows_an_alarm(mgr, broker, alarm):
    mgr.configure(broker.managed)
    assert "no alarms" in mgr.cli("broker", "health").stdout
    alarm(True)
    assert "is short of memory" in ask(mgr, "health", code=3)["problems"][0]


@pytest.mark.needs_defaults
def test_each_consumer_is_shown_with_its_process(mgr, broker, queue, start_worker):
    php = f"[consumer:php]\nqueueName = {queue}\n{yii(broker.port)}"
    start_worker(PRINTER, php, amqp=broker.managed)

    def owners():
        return {
            c["process"]: c["pid"] for c in mgr.call("broker consumers", queue=queue)["consumers"]
        }

    wait_for(lambda: owners() == mgr.pids())
    assert "php:0" in mgr.cli("broker", "connections").stdout
    mgr.cli("broker", "close", "w:0")
    wait_for(lambda: "subscribed again" in mgr.log("w:0"))
    assert "no connection is named" in mgr.cli("broker", "close", "../users", code=1).stderr


def test_policies(mgr, broker, queue):
    name = f"{queue}/a b?"
    mgr.configure(broker.managed)

    def policies():
        return {p["name"]: p["definition"] for p in ask(mgr, "policies")["policies"]}

    before = policies()
    mgr.cli("broker", "set-policy", name, f"^{queue}$", '{"max-length": 5}')
    assert policies() == before | {name: {"max-length": 5}}
    mgr.cli("broker", "clear-policy", name)
    assert policies() == before
    assert "nonsense" in mgr.cli("broker", "set-policy", "p", "x", '{"nonsense": 1}', code=1).stderr


def test_mirroring_is_set_on_3_and_explained_on_4(mgr, broker, queue):
    mgr.configure(broker.managed)
    if ask(mgr, "health")["version"].startswith("3."):
        mgr.cli("broker", "mirror", f"^{queue}$", "--copies", 2)
        assert ask(mgr, "policies")["policies"][0]["definition"]["ha-params"] == 2
        mgr.cli("broker", "clear-policy", "mirror")
    else:
        assert "type = quorum" in mgr.cli("broker", "mirror", f"^{queue}$", code=1).stderr


def test_without_the_plugin_it_says_what_is_missing(mgr):
    for keys in ("", f"management_url = http://127.0.0.1:{free_port()}"):
        mgr.configure(f"[amqp]\nport = {free_port()}\npassword = hunter2\n{keys}")
        error = mgr.cli("broker", "health", code=1).stderr
        assert "rabbitmq-plugins enable rabbitmq_management" in error
        assert "hunter2" not in error
