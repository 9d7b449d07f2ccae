"""Today's daemon reads what the release left in its state folder."""

import html
import json
import os
import re
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.release import internals, shop
from tests.release.samples import BOOT_ID, changes, sample, sample_text
from tests.support.console import Console
from tests.support.waiting import wait_for


def journal_entries(text):
    """The last value of each entry, by kind and then by key."""
    entries = {}
    for line in text.splitlines()[1:]:
        for kind, key, value in map(json.loads, line.split("\t")):
            entries.setdefault(kind, {})[key] = value
    return {kind: {k: v for k, v in values.items() if v} for kind, values in entries.items()}


SAVED = journal_entries(sample_text("journal.jsonl"))


def start_time(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])


@pytest.fixture
def survivors(mgr):
    """Restores the release's state, with a live process for each child. Gives their pids by name."""
    journal = sample_text("journal.jsonl", mgr.folder)
    journal = journal.replace(BOOT_ID, Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    journal = re.sub(r'"uid":\d+', f'"uid":{os.geteuid()}', journal)
    journal = re.sub(r'"began":[\d.]+', f'"began":{time.monotonic()}', journal)
    process_file, children = sample_text("process_manager.ini"), {}
    for saved in SAVED["child"].values():
        environment = mgr.environment | {"AMQPMGR_ID": saved["secret"]}
        child = subprocess.Popen(["sleep", "600"], env=environment, start_new_session=True)
        children[SAVED["process"][str(saved["process"])]["name"]] = child
        identity = '"pid":{},"started":{},'.format
        journal = journal.replace(
            identity(saved["pid"], saved["started"]), identity(child.pid, start_time(child.pid))
        )
        process_file = process_file.replace(f"\n{saved['pid']}_", f"\n{child.pid}_")
    mgr.write("state/journal.jsonl", journal)
    mgr.write("state/logs/events.jsonl", sample_text("events.jsonl", mgr.folder))
    for name in ("process_manager.ini", "state/process_file.last"):
        mgr.write(name, process_file)
    yield {name: child.pid for name, child in children.items()}
    for child in children.values():
        child.kill()
        child.wait()


def start_without_a_broker(mgr):
    """No cron can run then, so its state stays as the release left it."""
    shop.start(mgr, f"[amqp]\nport = {internals.free_port()}\n{shop.PROCESSES}", code=None)


def test_the_journal_gives_back_every_process_pool_and_alert(mgr, survivors):
    start_without_a_broker(mgr)
    assert mgr.pids() == survivors
    assert {
        name: (p["state"], p["queue"], p["restarts"]) for name, p in mgr.processes().items()
    } == {
        "broken:0": ("fatal", None, 0),
        "mail:0": ("running", "mail", 0),
        "mail:1": ("running", "mail", 0),
        "sms:0": ("running", "sms (eu)", 1),
        "sms:1": ("stopped", "sms (eu)", 0),
        "thumbs:0": ("running", "thumbs", 0),
        "thumbs:1": ("running", "thumbs", 0),
    }
    assert "exit 3" in mgr.processes()["broken:0"]["reason"]
    programs = {program["name"]: program for program in mgr.status()["programs"]}
    assert programs["thumbs"]["scaling"]["pinned"]
    assert changes(list(SAVED["alert"].values()), mgr.status()["alerts"]) == []

    # Another fingerprint would have the daemon replace the processes that it has just adopted.
    assert mgr.call("reload", dry_run=True)["plan"] == []
    mgr.cli("stop", "mail:1")
    assert mgr.pids() == {name: pid for name, pid in survivors.items() if name != "mail:1"}


def test_cron_state_and_events_are_kept(mgr, survivors):
    start_without_a_broker(mgr)
    saved, (cron,) = SAVED["cron"]["sweep"], mgr.call("cron list")["crons"]
    shown = {
        name: saved[name] for name in ("schedule", "last_run", "last_job", "last_skip", "skips")
    }
    assert all(shown.values())
    assert changes(shown, cron) == []
    assert cron["next_run"] == saved["tick"] + 1

    events = [json.loads(line) for line in sample_text("events.jsonl", mgr.folder).splitlines()]
    *earlier, first_of_today = mgr.call("events")["events"][: len(events) + 1]
    assert changes(events, earlier) == []
    assert first_of_today["id"] == events[-1]["id"] + 1


def test_the_process_file_keeps_its_lines_and_takes_an_edit(mgr, survivors):
    def revision_and_lines(text):
        header, *lines = re.sub(r"_\d+ =", "_DAEMON =", text).splitlines()
        return int(re.search(r"revision (\d+)", header)[1]), lines

    released_text = mgr.read("process_manager.ini")
    revision, lines = revision_and_lines(released_text)
    start_without_a_broker(mgr)
    wait_for(lambda: revision_and_lines(mgr.read("process_manager.ini"))[1] == lines)
    text = mgr.read("process_manager.ini")
    assert revision_and_lines(text)[0] > revision

    (quoted_line,) = re.findall(rf'^{survivors["sms:0"]}_\d+ = ".*\n', text, re.M)
    mgr.write("process_manager.ini", text.replace(quoted_line, ""))
    wait_for(lambda: mgr.pids().keys() == survivors.keys() - {"sms:0"})
    assert not mgr.read("process_manager.ini.rejected")


def test_fingerprints_are_those_of_the_release(mgr):
    """A process whose fingerprint has changed is replaced, so an upgrade would restart them all."""
    mgr.configure(shop.FINGERPRINTS, shop.COMMON)
    assert internals.fingerprints(mgr.config) == sample("fingerprints.json")


def test_the_charts_show_the_history_of_the_release(mgr):
    released = sample("history.json")
    mgr.state.mkdir()
    # Moved to about ten minutes ago, by a whole number of the longest buckets.
    shift = (int(time.time()) - 600 - released["day"][-1]["time"]) // 240 * 240
    with closing(sqlite3.connect(mgr.state / "history.sqlite")) as database:
        database.executescript(sample_text("history.sql"))
        for table in ("buckets", "marks"):
            # In two steps, so that no row takes the key of one that has not moved yet.
            for new_time in ("-time", f"{shift} - time"):
                database.executescript(f"UPDATE {table} SET time = {new_time}")
    mgr.start("[consumer:orders]\ncommand = sleep 600\nstartsecs = 0\n[web]\nport = 0")
    console = Console(mgr)

    for span in ("hour", "day"):
        expected = [bucket | {"time": bucket["time"] + shift} for bucket in released[span]]
        buckets = console.get(f"/api/history?program=orders&span={span}").json["buckets"]
        assert changes(expected, buckets[: len(expected)]) == []
    (decision,) = released["decisions"]
    assert decision in html.unescape(console.get("/program?name=orders").text)
