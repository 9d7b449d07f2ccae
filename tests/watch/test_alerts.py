import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.scripts import php
from tests.support.waiting import wait_for
from tests.watch.helpers import FUNCTION, await_seen, outlast_a_stall

ALERT = "\n[alert:ops]\ncommand = sh -c 'cat >> notices'\nafter = 1\n"


def told(mgr, kind=None):
    notices = map(json.loads, mgr.read("notices").splitlines())
    return [(n["kind"], n["state"]) for n in notices if kind in (None, n["kind"])]


def await_both(mgr, kind, mend):
    wait_for(lambda: told(mgr, kind))
    assert kind in [alert["kind"] for alert in mgr.status()["alerts"]]
    mend()
    wait_for(lambda: (kind, "resolved") in told(mgr))
    assert told(mgr, kind) == [(kind, "firing"), (kind, "resolved")]


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status := server.status)
            self.end_headers()
            if status == 200:
                server.taken.append(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.taken = 200, []
        server.url = f"http://127.0.0.1:{server.server_port}/s3cret"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_crash_loop_begins_and_ends_once_even_under_a_new_daemon(mgr):
    mgr.start(f"[consumer:w]\ncommand = sh -c 'test -e fixed && sleep 600'{ALERT}", code=1)

    def mend():
        wait_for(lambda: '"alert"' in mgr.read("state/journal.jsonl"))
        mgr.kill_daemon()
        mgr.write("fixed", "")
        mgr.start()

    await_both(mgr, "crash_loop", mend)


def test_a_webhook_that_is_down_gets_both_later_and_is_never_shown(mgr, webhook):
    webhook.status = 302
    alert = f"[alert:ops]\nwebhook = {webhook.url}\nafter = 0"
    mgr.start(f"[consumer:w]\ncommand = sh -c 'exit 3'\n{alert}", code=1)
    assert wait_for(lambda: mgr.status()["warnings"]) == [
        "alert ops was not delivered: its webhook answered HTTP 302"
    ]
    assert "HTTP 302" in mgr.cli("test-alert", code=1).stderr
    mgr.cli("stop", "w")
    webhook.status = 200
    wait_for(lambda: len(webhook.taken) == 2)
    assert [notification["state"] for notification in webhook.taken] == ["firing", "resolved"]
    assert webhook.taken[0]["text"].endswith(": w: 1 of 1 crashing, exit 3")
    assert "s3cret" not in mgr.error_log() + json.dumps(mgr.call("events"))


def test_a_command_gets_the_notice_in_its_environment(mgr):
    mgr.configure(
        "[alert:ops]\ncommand = sh -c 'echo $AMQPMGR_ALERT_NAME $AMQPMGR_ALERT_STATE >>n'"
    )
    assert mgr.cli("test-alert", "ops").stdout == "ops: delivered\n"
    assert mgr.read("n") == "ops firing\nops resolved\n"


def test_a_stall(mgr, start_pool, broker):
    start_pool(f"{php(broker.port)}stall_timeout = 1{ALERT}")
    await_seen(mgr, "w:0")
    os.kill(mgr.pids()["w:0"], signal.SIGUSR1)
    wait_for(lambda: told(mgr) == [("stall", "firing"), ("stall", "resolved")])


def test_a_backlog_with_no_process(mgr, start_pool, broker, queue):
    start_pool(f"{php(broker.port)}autostart = no{ALERT}")
    broker.publish(queue, ["0"])
    await_both(mgr, "no_consumer", lambda: mgr.cli("start", "w"))


@pytest.mark.parametrize("kind", ["not_moving", "long_wait"])
def test_a_backlog_that_waits(mgr, start_pool, broker, queue, kind):
    start_pool(f"{php(broker.port)}stall_timeout = 2{ALERT}max_wait = 2\nwhen = {kind}")
    broker.publish(queue, ["hold"] * 3)
    await_both(mgr, kind, lambda: mgr.write("release", ""))
    assert len(told(mgr)) == 2


def test_a_healthy_polling_worker_raises_none(mgr, start_pool, broker, queue):
    start_pool(f"{php(broker.port, 'poll')}stall_timeout = 2{ALERT}programs = w")
    broker.publish(queue, ["0.1"] * 600)
    outlast_a_stall(mgr, broker, queue)
    assert broker.ready(queue)
    assert told(mgr) == []


def test_only_new_dead_letters_count(mgr, start_pool, broker, queue):
    broker.declare(f"{queue}.dead")
    broker.publish(f"{queue}.dead", ["old"])
    start_pool(f"{FUNCTION}retries = 0{ALERT}")
    broker.publish(queue, ["not a number"])
    await_both(mgr, "dead_letters", lambda: mgr.cli("dead", "purge", queue, "--yes"))
    assert "new dead letters; it has 2" in mgr.read("notices")


def test_an_outage_is_one_alert_and_not_a_crash_loop(mgr, start_pool, proxy):
    start_pool(f"{php(proxy.port)}numprocs = 2{ALERT.replace('= 1', '= 5')}", proxy.section)
    proxy.cut()
    await_both(mgr, "broker_away", proxy.restore)
    assert len(told(mgr)) == 2


@pytest.mark.parametrize("section", ["section", "managed"])
def test_an_alarm(mgr, start_pool, broker, alarm, section):
    start_pool(php(broker.port) + ALERT, getattr(broker, section))
    alarm(True)
    wait_for(lambda: "every publisher is blocked" in str(mgr.status()["problems"]))
    await_both(mgr, "broker_alarm", lambda: alarm(False))


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("[alert]\ncommand = x", "[alert] needs a name"),
        ("[alert:a]\nwhen = stall", "needs a webhook or a command"),
        ("[alert:a]\nwebhook = file:///etc/passwd", "expected an address such as"),
        ("[alert:a]\ncommand = x\nwhen = stal", "did you mean stall?"),
        ("[alert:a]\ncommand = x\nprograms = mail", "there is no program mail"),
        ("[consumer:a]\ncommand = x\nmaxprocs = 2", "maxprocs needs a queueName"),
        ("[consumer:a]\ncommand = x\nminprocs = 2", "minprocs needs maxprocs"),
        ("[consumer:a]\ncommand = x\nqueueName = q\nminprocs = 3\nmaxprocs = 2", "above maxprocs"),
    ],
)
def test_mistakes(mgr, text, mistake):
    mgr.configure(text)
    assert mistake in mgr.cli("check", code=2).stderr
