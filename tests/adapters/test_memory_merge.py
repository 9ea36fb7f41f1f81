"""Claude Code's memory files on several machines: edits, deletions, conflicts and lost state."""

import itertools
import random
import shutil
import sys

import pytest

from git_agentsync.adapters.common import placement
from tests.support import helpers
from tests.support.helpers import settle

station = helpers.station
SESSION = ("claude-code", "memory")
INITIAL = {"MEMORY.md": "- one\n- two\n- three\n", "topic.md": "topic\n"}


@pytest.fixture
def agent():
    return "claude-code"


@pytest.fixture
def machines(station):
    """Two machines that both have the files in INITIAL."""
    a, b = station("a"), station("b")
    write_files(a, INITIAL)
    settle(a, b)
    return a, b


def get_directory(machine):
    return machine.sim.folder(machine.root) / "memory"


def write_files(machine, files):
    """Write each text, or delete the file if it is None."""
    get_directory(machine).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        if text is None:
            (get_directory(machine) / name).unlink()
        else:
            (get_directory(machine) / name).write_bytes(text.encode())


def read_files(machine):
    return {path.name: path.read_bytes().decode() for path in get_directory(machine).glob("*")}


def pull_from(machine, source):
    machine.hub = {"memory": dict(enumerate(source.vault.list_plaintexts(SESSION)))}
    machine.pull()


def assert_converged(machines, expected):
    settle(*machines)
    for machine in machines:
        assert read_files(machine) == expected
        assert machine.export() == 0
        machine.lose_cache()
        assert machine.export() == 0


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        pytest.param(
            {"MEMORY.md": "- 1\n- two\n- three\n"},
            {"MEMORY.md": "- one\n- 2\n- three\n- four\n"},
            {"MEMORY.md": "- 1\n- 2\n- three\n- four\n"},
            id="corrections",
        ),
        pytest.param({"topic.md": None}, {"new.md": "new\n"}, {"topic.md": None, "new.md": "new\n"}, id="deletion"),
        pytest.param({"topic.md": None}, {"topic.md": None}, {"topic.md": None}, id="both delete"),
        pytest.param({"topic.md": None}, {"topic.md": "edit\n"}, {"topic.md": "edit\n"}, id="deletion, then edit"),
        pytest.param({"topic.md": "edit\n"}, {"topic.md": None}, {"topic.md": "edit\n"}, id="edit, then deletion"),
        pytest.param({"topic.md": None}, {"topic.md": "topic\n"}, {"topic.md": None}, id="rewrite is no edit"),
        pytest.param({"topic.md": None, "t.md": "topic\n"}, {}, {"topic.md": None, "t.md": "topic\n"}, id="rename"),
    ],
)
def test_concurrent_changes_merge(machines, station, first, second, expected):
    write_files(machines[0], first)
    write_files(machines[1], second)
    files = {name: text for name, text in (INITIAL | expected).items() if text is not None}
    assert_converged([*machines, station("new")], files)


def test_a_deleted_file_can_be_created_again_with_the_same_content(machines):
    a, b = machines
    write_files(a, {"topic.md": None})
    settle(a, b)
    write_files(b, INITIAL)
    assert_converged(machines, INITIAL)


def test_the_last_file_can_be_deleted_and_rolled_back(machines):
    a, b = machines
    for name in INITIAL:
        write_files(a, {name: None})
        settle(a, b)
    assert read_files(a) == read_files(b) == {}
    b.rollback("memory")
    assert read_files(b) == {"topic.md": "topic\n"}


@pytest.mark.parametrize("loss", ["files", "directory"])
def test_an_empty_store_deletes_nothing_and_is_restored(machines, loss):
    a, b = machines
    if loss == "files":
        write_files(a, dict.fromkeys(INITIAL))
    else:
        shutil.rmtree(get_directory(a))
    assert a.push() == 0
    with a.opened() as workspace:
        assert workspace.pending.incoming() == ([SESSION] if loss == "files" else [])
    assert len(a.notes) == (loss == "files")
    a.pull(restore=loss == "directory")
    assert_converged([a, b], INITIAL)


def test_an_import_names_the_files_that_it_deletes(machines):
    a, b = machines
    name = next(name for name in INITIAL if name != "MEMORY.md")
    write_files(a, {name: None})
    settle(a, b)
    assert name not in read_files(b) and [note for note in b.notes if name in note]


def test_an_empty_directory_in_an_unused_store_does_not_receive_the_import(station, tmp_path):
    a, b = station("a"), station("b")
    write_files(a, INITIAL)
    b.sim.start(b.root, "base")
    write_files(b, {})
    configured = shutil.move(b.sim.root, tmp_path / "configured")
    write_files(b, {})
    b.env = b.env | {"CLAUDE_CONFIG_DIR": str(configured)}
    settle(a, b)
    assert read_files(b) == {} and [path.name for path in configured.rglob("topic.md")] == ["topic.md"]


def test_a_new_file_in_a_replaced_store_removes_nothing(machines):
    a, b = machines
    shutil.rmtree(get_directory(a))
    write_files(a, {"MEMORY.md": "- one\n- fresh\n"})
    assert_converged([a, b], INITIAL | {"MEMORY.md": "- one\n- two\n- three\n- fresh\n"})


def test_a_restored_backup_reverts_nothing(machines, tmp_path):
    a, b = machines
    shutil.copytree(get_directory(a), tmp_path / "backup")
    write_files(a, expected := {"MEMORY.md": "- 1\n", "new.md": "new\n"})
    write_files(a, {"topic.md": None})
    settle(a, b)
    shutil.rmtree(get_directory(a))
    (tmp_path / "backup").rename(get_directory(a))
    assert a.push() == 0
    assert_converged([a, b], expected)


@pytest.mark.skipif(sys.platform == "win32", reason="makes a symlink")
def test_a_file_that_is_skipped_is_not_deleted(machines, tmp_path):
    a, b = machines
    write_files(a, {"topic.md": None})
    (get_directory(a) / "topic.md").symlink_to(tmp_path)
    settle(a, b)
    assert read_files(b) == INITIAL


def test_a_rename_that_changes_only_case_reaches_a_case_insensitive_disk(machines, monkeypatch):
    a, b = machines
    monkeypatch.setattr(placement, "ignores_case", lambda directory: True)
    write_files(a, {"topic.md": None, "Topic.md": "topic\n"})
    settle(a, b)
    assert_converged([a, b], {"MEMORY.md": INITIAL["MEMORY.md"], "Topic.md": "topic\n"})


def test_a_new_machine_keeps_its_own_lines_and_removes_none(machines, station):
    new = station("new")
    write_files(new, {"MEMORY.md": "- own\n", "topic.md": "topic\n"})
    new.fetch()
    new.push()
    write_files(new, {"MEMORY.md": "- own, corrected\n"})
    assert_converged([*machines, new], INITIAL | {"MEMORY.md": INITIAL["MEMORY.md"] + "- own, corrected\n"})


def test_an_outdated_copy_that_was_exported_before_any_fetch_restores_nothing(machines, station):
    a, b = machines
    write_files(a, {"MEMORY.md": "- 1\n- two\n", "topic.md": None})
    write_files(new := station("new"), INITIAL)
    assert_converged([a, b, new], {"MEMORY.md": "- 1\n- two\n"})


def test_two_clones_that_share_a_memory_directory_restore_nothing(machines, station):
    a, b = machines
    clone = station("clone", root=b.root)
    clone.home, clone.sim = b.home, b.sim
    clone.pull()
    write_files(a, {"MEMORY.md": "- one\n- temporary\n"})
    settle(a, b)
    clone.push()
    write_files(a, {"MEMORY.md": "- one\n- final\n"})
    assert_converged([a, b, clone], INITIAL | {"MEMORY.md": "- one\n- final\n"})


def test_a_correction_persists_when_the_sync_state_is_lost(machines):
    a, b = machines
    write_files(a, {"MEMORY.md": "- 1\n- two\n- three\n"})
    a.lose_cache()
    assert_converged([a, b], INITIAL | {"MEMORY.md": "- 1\n- two\n- three\n"})


def test_rollback_restores_until_the_next_import_and_an_edit_keeps_the_file(machines):
    a, b = machines
    write_files(a, {"MEMORY.md": "- 1\n- two\n- three\n", "topic.md": None})
    write_files(b, {"MEMORY.md": "- one\n- two\n- 3\n"})
    settle(a, b)
    b.rollback("memory")
    assert b.push() == 0
    b.pull()
    assert read_files(b) == INITIAL | {"MEMORY.md": "- one\n- two\n- 3\n"}
    write_files(b, {"topic.md": "kept\n"})
    b.pull(restore=True)
    assert_converged([a, b], {"MEMORY.md": "- 1\n- two\n- 3\n", "topic.md": "kept\n"})


def test_both_versions_of_a_binary_file_are_kept_until_one_is_deleted(machines):
    a, b = machines
    write_files(a, {"image.png": "\0a"})
    write_files(b, {"image.png": "\0b"})
    settle(a, b)
    files = read_files(a)
    (copy,) = files.keys() - {*INITIAL, "image.png"}
    assert sorted([files["image.png"], files[copy]]) == ["\0a", "\0b"]
    write_files(b, {"image.png": "\0c"})
    settle(a, b)
    assert read_files(a) == files | {"image.png": "\0c"}
    write_files(a, {copy: None})
    assert_converged([a, b], INITIAL | {"image.png": "\0c"})


def test_only_a_deletion_and_its_descendants_have_version_3(machines):
    a, _ = machines
    for files in ({"MEMORY.md": "edit\n"}, {"topic.md": None}, {"MEMORY.md": "later\n"}):
        write_files(a, files)
        a.push()
    graph = a.graph("memory")
    assert [graph.live[name].version for name in graph.sort_topologically()] == [1, 1, 3, 3]


@pytest.mark.parametrize("seed", range(5))
def test_random_edits_converge_with_no_line_lost_duplicated_or_revived(station, seed):
    """Three machines with skewed clocks pull from each other in a random order, which makes criss-cross merges."""
    rng, numbers = random.Random(seed), itertools.count()
    machines = [station(name, clock_offset=rng.randrange(-99, 99)) for name in "abc"]
    added, removed, deleted = set(), set(), set()
    for machine in machines:
        write_files(machine, {"pinned.md": "keeps the directory from being empty\n"})
    for _ in range(40):
        machine, source = rng.sample(machines, 2)
        name = rng.choice(["MEMORY.md", "MEMORY.md", "topic.md"])
        lines = read_files(machine).get(name, "").splitlines()
        action = rng.choice(["pull", "pull", "pull", "add", "add", "correct", "remove", "move", "delete"])
        if action == "pull":
            pull_from(machine, source)
            assert machine.export() == 0
            continue
        if action == "delete" and name == "topic.md" and lines:
            deleted.update(lines)
            write_files(machine, {name: None})
        else:
            index = rng.randrange(len(lines) or 1)
            if action in ("correct", "remove") and lines:
                removed.add(lines.pop(index))
            if action in ("add", "correct"):
                lines.insert(index, f"{name} {next(numbers)}")
                added.add(lines[index])
            if action == "move" and lines:
                lines.insert(rng.randrange(len(lines)), lines.pop(index))
            write_files(machine, {name: "".join(f"{line}\n" for line in lines)})
        machine.export()
    machines.append(station("new"))
    for machine in machines:
        machine.hub = machines[-1].hub
    settle(*machines)
    files = read_files(machines[0])
    lines = (files.get("MEMORY.md", "") + files.get("topic.md", "")).splitlines()
    assert len(lines) == len(set(lines)) and added - removed - deleted <= set(lines)
    assert removed.isdisjoint(files.get("MEMORY.md", "").splitlines())
    assert_converged(machines, files)
