import json
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from amqpmgr.config.cron import Cron
from amqpmgr.dispatcher.cron.ticks import due_tick
from tests.support.scripts import NAPPER
from tests.support.waiting import wait_for

PARIS = ZoneInfo("Europe/Paris")


def crons(mgr):
    return {cron["name"]: cron for cron in mgr.call("cron list")["crons"]}


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ((2026, 3, 28), ["28 02:30 +0100", "29 03:00 +0200", "30 02:30 +0200"]),
        ((2026, 10, 24), ["24 02:30 +0200", "25 02:30 +0200", "26 02:30 +0100"]),
    ],
    ids=["an hour is skipped", "an hour comes twice"],
)
def test_a_daily_job_fires_once_when_the_clocks_change(start, expected):
    cron, fired = Cron(schedule="30 2 * * *", timezone="Europe/Paris"), []
    after = began = int(datetime(*start, tzinfo=PARIS).timestamp())
    for now in range(began, began + 60 * 3600, 300):
        if tick := due_tick(cron, after, now):
            fired.append(f"{datetime.fromtimestamp(tick, PARIS):%d %H:%M %z}")
        after = now
    assert fired == expected


@pytest.mark.parametrize("cron", [Cron(schedule="0 * * * *"), Cron(every=3600)])
def test_missed_runs_become_the_last_one(cron):
    assert due_tick(cron, 3600, 7199) is None
    assert due_tick(cron, 3600, 10 * 3600 + 5) == 10 * 3600


def test_a_run_is_skipped_visibly_while_the_last_one_runs(mgr, start_tasks, queue):
    section = f'[cron:c]\nevery = 1s\ntask = slow\nqueue = {queue}\nkwargs = {{"n": 7}}'
    start_tasks("@task\ndef slow(n): note(n); hold()", f"numprocs = 2\n{section}")
    wait_for(lambda: crons(mgr)["c"]["skips"] >= 2 and crons(mgr)["c"]["last_state"] == "STARTED")
    assert mgr.read("notes") == "7\n"
    assert "still waits or runs" in mgr.events("skipped")[0]["text"]
    assert "was skipped" in mgr.cli("cron", "run", "c", code=1).stderr
    mgr.write("release", "")
    wait_for(lambda: mgr.read("notes").count("7") >= 3)


def test_overlap(mgr, start_worker, queue):
    start_worker(
        NAPPER, f"numprocs = 2\n[cron:c]\nevery = 1\nqueue = {queue}\nbody = hold\noverlap = yes"
    )
    wait_for(lambda: "began" in mgr.log("w:0") and "began" in mgr.log("w:1"))


def test_downtime_makes_one_run_and_a_new_schedule_none(mgr, broker, queue):
    broker.declare(queue)
    keys = f'queue = {queue}\nbody = {{"a": 1}}\noverlap = yes\n'
    mgr.start(f"{broker.section}[cron:c]\nschedule = 0 0 1 1 *\n{keys}")
    place = wait_for(
        lambda: [x for x in mgr.read("state/journal.jsonl").split("\n") if '"cron"' in x]
    )
    mgr.cli("shutdown")
    kind, name, fields = json.loads(place[0])
    with (mgr.state / "journal.jsonl").open("a") as journal:
        print(json.dumps([kind, name, fields | {"after": 1e9}]), file=journal)
    mgr.start()
    wait_for(lambda: crons(mgr)["c"]["last_run"])
    ((properties, body),) = broker.take(queue)
    assert (properties.content_type, body) == ("application/json", b'{"a": 1}')
    mgr.configure(f"{broker.section}[cron:c]\nschedule = @yearly\ntz = asia/tokyo\n{keys}")
    assert "update cron c" in mgr.cli("reload").stdout
    assert "0 0 1 1 * (Asia/Tokyo)" in mgr.cli("cron", "list").stdout
    mgr.cli("cron", "run", "c")
    assert broker.ready(queue) == 1


def test_a_commands_queue_does_not_pile_up(mgr, broker, queue):
    broker.declare(queue)
    mgr.start(f"{broker.section}[cron:c]\nevery = 1\nqueue = {queue}")
    wait_for(lambda: crons(mgr)["c"]["skips"] >= 2)
    assert broker.ready(queue) == 1


@pytest.mark.parametrize(
    ("keys", "mistake"),
    [
        ("task = t", "needs a schedule or every"),
        ("task = t\nschedule = * * * *", "expected five fields"),
        ("task = t\nschedule = 61 * * * *", "bad minute"),
        ("task = t\nevery = 1\ntimezone = Europe/Pariss", "did you mean Europe/Paris?"),
        ("task = t\nevery = 1\nargs = 1, 2", "expected JSON such as"),
        ("every = 1", "needs a task, or a queue"),
    ],
)
def test_mistakes(mgr, keys, mistake):
    mgr.configure(f"[cron:c]\n{keys}")
    assert mistake in mgr.cli("check", code=2).stderr
