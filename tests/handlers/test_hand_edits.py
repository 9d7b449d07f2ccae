import os
import signal
import subprocess

import pytest

from tests.support.instance import SLEEPER, is_alive
from tests.support.waiting import wait_for

CONFIG = f"""
    [consumer:mail]
    queueName = mail
    numprocs = 3
    {SLEEPER}
    [consumer:cron]
    {SLEEPER}
"""


@pytest.fixture
def pids(mgr):
    mgr.start(CONFIG)
    return mgr.settle(4)


def edit(mgr, script):
    subprocess.run(["sh", "-ec", script], env={"F": mgr.process_file, **os.environ}, check=True)


def revision(mgr):
    return int(mgr.read(mgr.process_file).split()[2].rstrip("."))


def test_the_file_lists_each_live_process(mgr, pids):
    parent = mgr.status()["pid"]
    assert mgr.process_file.read_text().splitlines()[1:] == [
        f"{pids['cron:0']}_{parent} = -,cron",
        *(f"{pids[f'mail:{n}']}_{parent} = mail,mail" for n in range(3)),
    ]
    assert mgr.process_file.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    "script",
    [
        'sed -i "/^{pid}_/d" "$F"',
        'grep -v "^{pid}_" "$F" > "$F.new"; mv "$F.new" "$F"',
        'kept=$(grep -v "^{pid}_" "$F"); printf %s "$kept" > "$F"',
        'mv "$F" "$F~"; grep -v "^{pid}_" "$F~" > "$F"; rm "$F~"',
        'grep -v "^{pid}_" "$F" > "$F.k"; (head -2 "$F.k"; sleep 1; tail -n +3 "$F.k") > "$F"',
        'sed -i "s/^{pid}_/; &/; s/$/\\r/" "$F"',
        'sed -i "s|^{pid}_|// &|" "$F"',
    ],
    ids=["sed", "rename", "in place", "with a backup", "slowly", "commented out", "as in PHP"],
)
def test_removing_a_line_stops_that_process_alone(mgr, pids, script):
    edit(mgr, script.format(pid=pids.pop("mail:1")))
    assert mgr.settle(3) == pids
    wait_for(lambda: "; mail:1 is stopped (mail,mail)" in mgr.process_file.read_text())


def test_a_copied_or_new_line_starts_one_more(mgr, pids):
    edit(mgr, 'line=$(tail -1 "$F"); echo "$line" >> "$F"; echo "new one = -,cron" >> "$F"')
    after = mgr.settle(6)
    assert after.items() > pids.items()
    assert after.keys() - pids.keys() == {"mail:3", "cron:1"}


def test_a_changed_queue_moves_the_process(mgr, pids):
    edit(mgr, f'sed -i "/^{pids["mail:0"]}_/s/= mail,/= urgent,/" "$F"')
    wait_for(lambda: not is_alive(pids["mail:0"]))
    mgr.settle(4)
    assert sorted(mgr.file_lines().values()) == ["-,cron", "mail,mail", "mail,mail", "urgent,mail"]
    mgr.cli("stop", "urgent")
    assert mgr.cli("scale", "mail", 2).stdout.endswith("mail: 2 in total\n")


def test_an_editor_left_open_acts_on_the_replacement_and_only_once(mgr, pids):
    lines = mgr.process_file.read_text().splitlines(keepends=True)
    buffer = "".join(line for line in lines if not line.startswith(f"{pids['mail:0']}_")) + lines[1]
    mgr.cli("restart", "mail:0")
    mgr.cli("copy", "mail:1")
    os.kill(pids["mail:2"], signal.SIGKILL)
    mgr.process_file.write_text(buffer)
    wait_for(lambda: "cron:1" in mgr.pids())
    after = mgr.settle(5)
    assert after.keys() == {"cron:0", "cron:1", "mail:1", "mail:2", "mail:3"}
    mgr.process_file.write_text(buffer)
    wait_for(lambda: mgr.process_file.read_text() != buffer)
    assert mgr.settle(5) == after


@pytest.mark.parametrize(
    ("script", "logged"),
    [
        ('sed -i "3d; \\$a nonsense" "$F"', ":5: expected anything = QUEUE,PROGRAM"),
        (
            'sed -i "3d; \\$a x = mail,mial" "$F"',
            ":5: there is no program 'mial'; did you mean mail?",
        ),
        ('sed -i "1d; 3d" "$F"', ":1: lines are missing"),
        ('echo "x = mail,mail" > "$F"', ":1: lines are missing"),
        ('yes "x = mail,mail" | head -10000 >> "$F"', ":10005: that would make more than 10000"),
    ],
)
def test_a_bad_edit_does_nothing_and_is_kept(mgr, pids, script, logged):
    edit(mgr, f'{script}; cp "$F" "$F.saved"')
    wait_for(lambda: mgr.read("process_manager.ini.rejected"))
    assert mgr.read("process_manager.ini.rejected") == mgr.read("process_manager.ini.saved")
    assert f"process_manager.ini{logged}" in mgr.error_log()
    assert f"process_manager.ini{logged}" in mgr.events("command")[-1]["text"]
    assert mgr.settle(4) == pids


@pytest.mark.parametrize("script", ['rm "$F"', ': > "$F"'])
def test_a_deleted_or_emptied_file_is_written_again(mgr, pids, script):
    edit(mgr, script)
    assert mgr.settle(4) == pids


def test_no_edit_signals_a_stranger(mgr, pids):
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            text = mgr.process_file.read_text()
            forged = text.replace(f"{pids['mail:0']}_", f"{stranger.pid}_")
            mgr.process_file.write_text(forged)
            wait_for(lambda: "mail:3" in mgr.pids())
            mgr.settle(4)
            before = revision(mgr)
            mgr.process_file.write_text(text.replace(f"{pids['mail:0']}_", "; "))
            wait_for(lambda: revision(mgr) > before)
            mgr.cli("shutdown")
            assert stranger.poll() is None
        finally:
            stranger.kill()


def test_no_edit_is_lost_and_no_half_file_seen_while_the_file_keeps_changing(mgr):
    mgr.start(f"{CONFIG}\n[consumer:flapper]\ncommand = sleep 0.1\nnumprocs = 8")
    for number in range(30):
        before = revision(mgr)
        with open(mgr.process_file, "a") as file:
            file.write(f"extra{number} = -,cron\n")

        def is_rewritten(before=before):
            text = mgr.process_file.read_text()
            assert text.startswith("; revision ")
            assert text.count(",mail\n") == 3
            return revision(mgr) > before

        if number % 3 == 0:
            wait_for(is_rewritten)
    wait_for(lambda: sum(name.startswith("cron:") for name in mgr.pids()) == 31)
    assert not mgr.read("process_manager.ini.rejected")


def test_what_was_saved_while_no_daemon_ran_is_kept(mgr, pids):
    mgr.cli("shutdown")
    assert mgr.file_lines() == {}
    last = revision(mgr)
    mgr.start()
    assert revision(mgr) > last
    assert not mgr.read("process_manager.ini.rejected")
    mgr.cli("shutdown")
    mgr.process_file.write_text("1_2 = mail,mail\n")
    mgr.start()
    mgr.settle(4)
    assert mgr.read("process_manager.ini.rejected") == "1_2 = mail,mail\n"
