import json
import os
import signal

from prometheus_client.parser import text_string_to_metric_families

from amqpmgr.web.charts import charts
from amqpmgr.web.history import SPANS, History
from tests.support.console import Console
from tests.support.instance import is_alive
from tests.support.waiting import wait_for


def samples(console):
    families = text_string_to_metric_families(console.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_status_is_that_of_the_command_line(mgr, console):
    ours, theirs = console.get("/api/status").json, json.loads(mgr.cli("status", "--json").stdout)
    for process in ours["processes"] + theirs["processes"]:
        del process["uptime"]
    assert ours == theirs
    assert ours["web"] == console.url
    assert len(mgr.file_lines()) == len(ours["processes"]) == 3


def test_changes_answer_with_their_outcome_and_can_show_progress(mgr, console):
    assert console.post("/api/scale", program="mail", count=4).json["result"]["total"] == 4
    streamed = console.send(
        "POST",
        "/api/restart",
        {"targets": ["mail"], "batch": 2},
        console.token,
        {"Accept": "application/x-ndjson"},
    )
    *progress, outcome = map(json.loads, streamed.text.splitlines())
    assert [line["progress"][:9] for line in progress] == ["mail: 2/4", "mail: 4/4"]
    assert outcome["ok"]
    refusal = console.post("/api/stop", targets=["mial"])
    assert (refusal.status, refusal.json["ok"], "did you mean mail?" in refusal.json["error"]) == (
        409,
        False,
        True,
    )
    assert console.get("/api/logs?target=orders").json == {
        "lines": [{"name": "orders:0", "line": "hello from orders:0"}]
    }


def test_metrics_count_on_across_restarts(mgr, broker, queue, start_console):
    mgr.write("app.py", "def handle(message): assert message.body != b'x'")
    console = start_console(
        f"{broker.section}[consumer:w]\nqueueName = {queue}\nfunction = app:handle\nretries = 0"
    )
    for total in (2, 4):
        broker.publish(queue, "axb")
        wait_for(
            lambda total=total: (
                samples(console).get(("amqpmgr_messages_handled_total", "w")) == total
            )
        )
        mgr.cli("restart")
    mgr.cli("stop", "w")
    broker.publish(queue, "abc")
    found = samples(console)
    assert found["amqpmgr_messages_failed_total", "w"] == 2
    assert found["amqpmgr_handling_seconds_total", "w"] > 0
    assert (
        found["amqpmgr_processes", "w", "stopped"],
        found["amqpmgr_processes", "w", "running"],
    ) == (1, 0)
    assert (found["amqpmgr_queue_ready", queue], found["amqpmgr_queue_consumers", queue]) == (3, 0)


def test_while_the_dispatcher_is_away_every_page_says_so(mgr, console):
    assert console.send("GET", "/healthz")[::2] == (200, "ok\n")
    mgr.kill_daemon()
    assert console.send("GET", "/healthz")[::2] == (503, "down\n")
    assert console.get("/api/status").status == 503
    assert samples(console) == {("amqpmgr_up",): 0}
    for path in ("/", "/program?name=mail", "/events", "/health"):
        assert ' away">' in console.get(path).text
    web = int(mgr.read("state/web.lock"))
    mgr.state.rename(mgr.folder / "discarded")
    wait_for(lambda: not is_alive(web))


def test_the_web_process_is_started_again_and_costs_no_consumer(mgr, console):
    pids, web = mgr.pids(), int(mgr.read("state/web.lock"))
    os.kill(web, signal.SIGKILL)
    wait_for(lambda: mgr.read("state/web.lock") not in ("", f"{web}\n") and mgr.status()["web"])
    assert Console(mgr).get("/").status == 200
    assert mgr.pids() == pids


def test_health_names_each_server_and_masks_secrets(mgr, broker, start_console):
    console = start_console(
        f"{broker.section}password = hunter2\n[handler]\nclass = amqp\n"
        "[consumer:a]\ncommand = ./child --password=swordfish redis://:marlin@host\nenvironment = K=tuna"
    )
    health = console.get("/api/health").json
    assert [server["trouble"].rpartition(": ")[2] for server in health["servers"]] == [
        "it refused the user or password"
    ]
    assert health["daemon"]["write_queue"]["class"] == "amqp"
    paths = (
        "/health",
        "/api/health",
        "/program?name=a",
        "/api/settings?program=a",
        "/",
        "/api/plan",
    )
    shown = "".join(console.get(path).text for path in paths)
    assert "--password=***" in shown
    assert not [secret for secret in ("hunter2", "swordfish", "marlin", "tuna") if secret in shown]


def record(history, now, ready, running, handled):
    counters = {
        "handled": handled,
        "failed": handled and handled // 10,
        "handling_seconds": handled and handled * 0.55,
    }
    history.record([{"name": "a", "ready": ready, "running": running, **counters}], now, now)


def test_history_gives_rates_and_keeps_the_worst_of_each_bucket(tmp_path):
    history = History(str(tmp_path / "history"), None)
    for now, *figures in [
        (2400, 5, 3, 0),
        (2410, 90, 1, 100),
        (2420, None, 3, 300),
        (2430, 7, 3, 10),
    ]:
        record(history, now, *figures)
    reopened = History(str(tmp_path / "history"), None)
    hour = reopened.read("a", SPANS["hour"], 2440)
    assert [(bucket["ready"], bucket["rate"]) for bucket in hour] == [
        (5, None),
        (90, 10),
        (None, 20),
        (7, None),
    ]
    (day,) = reopened.read("a", SPANS["day"], 2440)
    assert day == {
        "time": 2400,
        "ready": 90,
        "running": 1,
        "rate": 15,
        "failure_rate": 1.5,
        "handling_seconds": 0.5,
    }
    record(history, 120_000, 0, 0, None)
    assert history.read("a", SPANS["day"], 2440) == []


def test_damaged_history_starts_afresh(tmp_path):
    (tmp_path / "history").write_bytes(b"nonsense" * 1000)
    record(history := History(str(tmp_path / "history"), None), 10, 1, 1, None)
    assert len(history.read("a", SPANS["hour"], 20)) == 1


def test_a_gap_in_the_figures_is_a_gap_in_the_line():
    buckets = [
        {"time": time, "ready": ready}
        for time, ready in [(0, 0), (10, 15), (1800, 5), (1810, None)]
    ]
    (chart,) = charts(buckets, SPANS["hour"], 3600, ["ready"])
    assert chart.line == "M0.0 100.0L2.8 25.0L5.6 25.0M500.0 75.0L502.8 75.0"
    assert (chart.ticks, chart.peak, chart.latest) == (["20", "10", "0"], "15", "–")
