import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr.config.ini import LineError
from amqpmgr.handlers import merge
from amqpmgr.handlers.format import ProcessLine, ProcessRow, parse, render
from amqpmgr.handlers.merge import Revisions

A, B, C = (ProcessLine(f"{pid}_9", "q", "p") for pid in (1, 2, 3))


def save(revisions, revision, *lines):
    header = f"; revision {revision}.\n" if revision else ""
    text = header + "".join(f"{line.key} = {line.queue},{line.program}\n" for line in lines)
    edit = revisions.merge(parse(text.encode()))
    revisions.note_applied(edit, [100 + number for number, _ in edit.added])
    return sorted(edit.removed), [line for _, line in edit.added]


@pytest.fixture
def revisions():
    revisions = Revisions(0)
    revisions.add({A: 10, B: 20})
    revisions.add({A: 10, C: 20})  # C has replaced B
    return revisions


def test_an_old_buffer_does_only_what_the_person_changed(revisions):
    assert save(revisions, 1, A, B) == ([], [])
    assert save(revisions, 1, A) == ([20], [])


def test_saving_twice_does_it_once_and_saving_more_does_the_rest(revisions):
    assert save(revisions, 2, A, A) == ([20], [A])
    assert save(revisions, 2, A, A) == ([], [])
    assert save(revisions, 2, A, A, A) == ([], [A])


def test_a_changed_line_is_a_removal_and_an_addition(revisions):
    moved = A._replace(queue="other")
    assert save(revisions, 2, moved, C) == ([10], [moved])


def test_a_second_save_can_correct_a_line_that_the_first_added(revisions):
    typo, meant = ProcessLine("new", "qq", "p"), ProcessLine("new", "q", "p")
    assert save(revisions, 2, A, C, typo) == ([], [typo])
    assert save(revisions, 2, A, C, meant) == ([104], [meant])
    assert save(revisions, 2, A, C, meant) == ([], [])


def test_two_editors_of_one_revision_do_not_undo_each_other(revisions):
    first, second = ProcessLine("first", "q", "p"), ProcessLine("second", "q", "p")
    assert save(revisions, 2, A, first) == ([20], [first])
    assert save(revisions, 2, C, second) == ([10], [second])


def test_without_the_header_lines_can_be_added_but_not_removed(revisions):
    assert save(revisions, None, A, C, C) == ([], [C])
    with pytest.raises(LineError, match="header"):
        save(revisions, None, A)


def test_a_revision_that_is_forgotten_or_never_was_is_refused(revisions, monkeypatch):
    monkeypatch.setattr(merge, "REMEMBERED_LINES", 1)
    revisions.add({A: 10})
    assert save(revisions, 2, A) == ([20], [])
    for revision in (1, 4):
        with pytest.raises(LineError, match="not a recent one"):
            save(revisions, revision, A)


@given(st.lists(st.sets(st.integers(0, 5)), min_size=1, max_size=12), st.data())
def test_every_revision_is_remembered_exactly(history, data):
    revisions = Revisions(0)
    for lineages in history:
        revisions.add({ProcessLine(str(n), "q", "p"): n for n in lineages})
    number = data.draw(st.integers(1, len(history)))
    assert save(revisions, number) == (sorted(history[number - 1]), [])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff; revision 1.\r\nx=q,p\r\n",
        ";Revision 1\r  x\t=  q , p  ; new",
        '# revision 1\n\nx = "q,p"',
    ],
)
def test_the_file_reads_the_same_however_it_was_saved(text):
    revision, ((_, line),) = parse(text.encode())
    assert (revision, line) == (1, ProcessLine("x", "q", "p"))


@pytest.mark.parametrize(
    "text", ["x", "x = q", "x = q,", "= q,p", "x = a,b,p", "[x]", "; revision 2"]
)
def test_a_line_that_cannot_be_understood_is_named(text):
    with pytest.raises(LineError) as caught:
        parse(f"; revision 1\n{text}".encode())
    assert caught.value.line == 2


def test_php_and_we_read_back_any_queue_name(tmp_path):
    names = ["-", "a+b", "no", "E_ALL", "007", "a b", "订单", "${HOME}", "a\\", '\\"', "a\\$b"]
    names += [f"a{char}b" for char in "!\"#$%&'()*./:;<=>?@[\\]^`{|}~"]
    rows = [ProcessRow("null", 0, 0, name, pid, "") for pid, name in enumerate(names, 1)]
    stopped = ProcessRow("p", 0, 0, "q", None, "p:0 is stopped")
    (tmp_path / "file").write_bytes(content := render(1, [*rows, stopped], 9))
    php = ["php", "-r", "echo json_encode(parse_ini_file($argv[1]));", tmp_path / "file"]
    assert json.loads(subprocess.check_output(php)) == {
        f"{row.pid}_9": f"{row.queue},null" for row in rows
    }
    assert [line.queue for _, line in parse(content).lines] == names
