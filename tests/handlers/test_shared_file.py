import os

import pytest

from amqpmgr.handlers import shared_file
from amqpmgr.handlers.shared_file import SharedFile
from tests.support.waiting import wait_for


@pytest.fixture(params=["exchange", "rename"])
def shared(request, tmp_path, monkeypatch):
    if request.param == "rename":  # as on NFS
        monkeypatch.setattr(shared_file, "_exchange", lambda *_: False)
    shared = SharedFile(str(tmp_path / "file"))
    shared.replace(b"ours 1\n")
    yield shared
    shared.close()


def test_an_edit_that_our_write_displaces_is_still_read(shared, tmp_path):
    (tmp_path / "new").write_bytes(b"theirs\n")
    (tmp_path / "new").replace(tmp_path / "file")
    shared.replace(b"ours 2\n")
    assert wait_for(lambda: shared.edits()) == [b"theirs\n"]
    assert (tmp_path / "file").read_bytes() == b"ours 2\n"
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("is_displaced", [False, True])
def test_an_edit_is_read_only_when_its_writer_has_closed(
    shared, tmp_path, monkeypatch, is_displaced
):
    monkeypatch.setattr(shared_file, "SETTLING_TIME", 0)
    with open(tmp_path / "file", "ab", buffering=0) as editor:
        if is_displaced:
            shared.replace(b"ours 2\n")
        assert shared.edits() == []
        editor.write(b"half")
        assert shared.edits() == []
        editor.write(b" and the rest\n")
    assert wait_for(shared.edits) == [b"ours 1\nhalf and the rest\n"]
    assert shared.edits() == []


def test_a_link_put_in_its_place_is_neither_read_nor_written_through(shared, tmp_path):
    (tmp_path / "secret").write_bytes(b"secret")
    (tmp_path / "file").unlink()
    (tmp_path / "file").symlink_to("secret")
    assert wait_for(lambda: shared.edits()) == [b""]
    shared.replace(b"ours 2\n")
    assert (tmp_path / "secret").read_bytes() == b"secret"


def test_a_group_that_was_allowed_to_edit_stays_so(shared, tmp_path):
    for given, kept in ((0o664, 0o664), (0o600, 0o644)):
        (tmp_path / "file").chmod(given)
        shared.replace(b"ours 2\n")
        assert (tmp_path / "file").stat().st_mode & 0o777 == kept
