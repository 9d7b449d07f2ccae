"""A broker's user with the permissions that the manual asks for, and with fewer."""

import pytest

from tests.hosted.conftest import ran, said
from tests.support.hostile import documented_permissions
from tests.support.waiting import wait_for

CONSUMER = """
    [consumer:w]
    queueName = {queue}
    function = app:handle
    retries = 1
    retry_delay = 0.1
    [handler]
    class = {handler}
    [alert:ops]
    command = sh -c 'cat >> notices'
    after = 1
"""


@pytest.fixture
def configure_as(mgr, broker, queue):
    def configure(pattern, more="", handler="local"):
        mgr.write("app.py", "def handle(m):\n    print('ran', m.attempt)\n    raise ValueError")
        login = broker.permit(queue, pattern)
        mgr.configure(broker.section + login + CONSUMER.format(queue=queue, handler=handler) + more)

    return configure


def test_they_are_enough(mgr, broker, queue, alarm, configure_as):
    definition = f"[queue:{queue}]\ntype = quorum\nexchange = {queue}"
    configure_as(documented_permissions(queue), definition, handler="amqp")
    assert mgr.check()["warnings"] == []
    mgr.start()
    mgr.cli("publish", queue, "x", "--delay", 0.1, "--exchange", queue)
    wait_for(lambda: broker.ready(f"{queue}.dead") == 1)
    assert "retried 1" in mgr.cli("dead", "retry", queue).stdout
    wait_for(lambda: broker.ready(f"{queue}.dead") == 1)
    assert "ACCESS_REFUSED" not in mgr.error_log()
    alarm(True)
    wait_for(lambda: "broker_alarm" in mgr.read("notices"))


def test_status_says_when_they_hide_an_alarm(mgr, queue, configure_as):
    configure_as(documented_permissions(queue).replace(r"|amq\.default", ""))
    mgr.start()
    wait_for(lambda: "no broker alarm can be seen" in said(mgr, "warnings"))


def test_a_retry_that_is_forbidden_is_held_until_it_is_allowed(mgr, broker, queue, configure_as):
    configure_as(rf"^({queue}.*|amq\.default)$")
    assert "may not configure, write and read amqpmgr.*" in mgr.check(code=1)["problems"][0]
    mgr.start()
    broker.publish(queue, "x")
    wait_for(lambda: "held, " in said(mgr, "problems") and "amqpmgr." in said(mgr, "problems"))
    assert (ran(mgr), broker.look(f"{queue}.dead")) == (["1"], None)
    broker.permit(queue, documented_permissions(queue))
    wait_for(lambda: broker.ready(f"{queue}.dead") == 1)
    assert ran(mgr) == ["1", "2"]


def test_check_names_each_missing_permission_and_changes_nothing(mgr, broker, queue, configure_as):
    broker.declare("other")
    broker.publish("other", "x")
    other = "[consumer:o]\nqueueName = other\nexec = true"
    configure_as(rf"^({queue}|shop|amqpmgr\..*)$", f"[queue:{queue}]\nexchange = shop\n{other}")
    rights = {"configure": "^$", "write": "^$", "read": "^other$"}
    (problem,) = mgr.check(code=1)["problems"]
    for name in ("write amq.default", "shop_AE", f"{queue}_AE", f"{queue}.dead", "read other"):
        assert name in problem
    broker.api("PUT", "permissions", broker.vhost, queue, body=rights)
    assert "read other," not in mgr.check(code=1)["problems"][0]
    assert [found["name"] for found in broker.api("GET", "queues", broker.vhost)] == ["other"]
    assert not broker.channel.basic_get("other")[0].redelivered


@pytest.mark.parametrize("denied", ["shop_AE", "shop"])
def test_a_queue_is_created_whole_or_not_at_all(mgr, broker, queue, configure_as, denied):
    configure_as(f"^(?!{denied}$)", f"[queue:{queue}]\nexchange = shop")
    assert denied in mgr.start(code=1).stderr
    assert f"cannot declare {queue}" in said(mgr, "problems")
    assert broker.look(queue) is broker.look(f"{queue}_AE") is None
    broker.permit(queue, ".*")
    wait_for(lambda: broker.consumers(queue) and not mgr.status()["problems"])
    mgr.cli("publish", queue, "x", "--exchange", "shop")
    wait_for(lambda: ran(mgr))
