"""A change to a store's files reaches the disk in order, and its rollback loses nothing written since."""

import json
import os

import pytest

from git_agentsync.adapters.common.transaction import Change, rollback
from git_agentsync.errors import AgentsyncError

BEFORE = {"appended": b"old\n", "rewritten": b"old\n", "removed": b"old\n"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def change_all(store, journal):
    with Change(journal) as change:
        change.append(store / "appended").write(b"new\n")
        change.write(store / "rewritten").write(b"new\n")
        change.write(store / "created").write(b"new\n")
        change.remove(store / "removed")
        change.commit()


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    for name, content in BEFORE.items():
        (tmp_path / "store" / name).write_bytes(content)
    return tmp_path / "store"


@pytest.fixture(params=["current", "first release"])
def journal(request, store, tmp_path):
    change_all(store, tmp_path / "journal")
    if request.param == "first release":
        manifest = tmp_path / "journal/files.json"
        fields = ("path", "action", "old_size", "old_mtime", "new_size", "new_mtime")
        manifest.write_text(json.dumps([{n: step[n] for n in fields} for step in json.loads(manifest.read_text())]))
    return tmp_path / "journal"


@pytest.fixture
def synced(monkeypatch):
    """The inode of each file as it is synced, and the name of each as it is replaced."""
    order, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: order.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda old, new: (order.append(os.path.basename(new)), replace(old, new)))
    return order


def test_a_rollback_can_be_repeated(store, journal):
    for _ in range(2):
        rollback(journal)
        assert contents(store) == BEFORE


@pytest.mark.parametrize("name", ["appended", "rewritten", "created", "removed"])
def test_a_rollback_refuses_to_lose_an_addition(store, journal, name):
    with (store / name).open("ab") as file:
        file.write(b"mine\n")
    before = contents(store)
    with pytest.raises(AgentsyncError, match=f"{name} has changed since"):
        rollback(journal)
    assert contents(store) == before


@pytest.mark.parametrize("name", ["rewritten", "created"])
def test_a_rollback_refuses_to_lose_an_edit_of_the_same_size(store, journal, name):
    (store / name).write_bytes(b"NEW\n")
    os.utime(store / name, (os.path.getmtime(journal / "files.json") + 60,) * 2)
    with pytest.raises(AgentsyncError, match="has changed since"):
        rollback(journal)
    assert (store / name).read_bytes() == b"NEW\n"


def test_a_rollback_looks_again_right_before_each_file(store, journal, monkeypatch):
    def write_meanwhile(descriptor):
        with (store / "rewritten").open("ab") as file:
            file.write(b"mine\n")

    monkeypatch.setattr(os, "fsync", write_meanwhile)
    with pytest.raises(AgentsyncError, match="has changed since"):
        rollback(journal)
    assert b"mine" in (store / "rewritten").read_bytes()


def test_a_rollback_takes_an_expendable_addition_along(store, journal):
    with (store / "appended").open("ab") as file:
        file.write(b"opened\n")
    rollback(journal, lambda path, added: added.read() == b"opened\n")
    assert contents(store) == BEFORE


def test_a_rollback_removes_an_append_that_was_cut_short(store, journal):
    os.truncate(store / "appended", 6)
    rollback(journal)
    assert contents(store) == BEFORE


def test_the_journal_and_the_new_content_are_on_disk_before_a_file_is_replaced(store, tmp_path, synced):
    change_all(store, tmp_path / "journal")
    needed = [*(tmp_path / "journal").iterdir(), store / "rewritten", store / "created"]
    assert {path.stat().st_ino for path in needed} <= set(synced[: synced.index("rewritten")])
    assert (store / "appended").stat().st_ino in synced


def test_a_first_import_waits_for_no_disk(store, tmp_path, synced):
    with Change(tmp_path / "journal") as change:
        change.append(store / "created").write(b"new\n")
        change.commit()
    assert synced == ["files.json", "created"]
