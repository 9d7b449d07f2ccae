"""A broker's user with no more than the permissions that the manual asks for."""

import re

import pytest

from tests.support.instance import ROOT
from tests.support.waiting import wait_for

CONSUMER = """
    [consumer:w]
    queueName = {queue}
    function = app:handle
    retries = 1
    retry_delay = 0.1
    [handler]
    class = amqp
    [alert:ops]
    command = sh -c 'cat >> notices'
    after = 1
"""


@pytest.fixture
def start_as(mgr, rabbitmq, broker, queue):
    def start(pattern):
        rabbitmq.control("add_user", queue, "secret")
        rabbitmq.control("set_permissions", queue, *[pattern.replace("mail", queue)] * 3)
        mgr.write("app.py", "def handle(message):\n    raise ValueError")
        login = f"user = {queue}\npassword = secret"
        mgr.start(broker.section + login + CONSUMER.format(queue=queue))

    return start


@pytest.fixture
def documented():
    return re.search(r"^\^.*\$$", (ROOT / "docs/production.md").read_text(), re.M)[0]


def test_they_are_enough(mgr, broker, queue, alarm, start_as, documented):
    start_as(documented)
    mgr.cli("publish", queue, "x", "--delay", 0.1)
    wait_for(lambda: broker.ready(f"{queue}.dead") == 1)
    assert "retried 1" in mgr.cli("dead", "retry", queue).stdout
    wait_for(lambda: broker.ready(f"{queue}.dead") == 1)
    assert "ACCESS_REFUSED" not in mgr.error_log()
    alarm(True)
    wait_for(lambda: "broker_alarm" in mgr.read("notices"))


def test_status_says_when_they_hide_an_alarm(mgr, start_as, documented):
    start_as(documented.replace(r"|amq\.default", ""))
    wait_for(lambda: "no broker alarm can be seen" in str(mgr.status()["warnings"]))
