"""Memory as it is stored: segments of version 3, and the directories and cursors that release 2.0 left."""

import base64
import json
import os
from contextlib import closing

import pytest

from git_agentsync.core import layout, segments
from git_agentsync.core.session import SyncState
from git_agentsync.state.cache import Cache
from git_agentsync.util.watch import get_change_token
from git_agentsync.vault import catalog
from tests.adapters.test_memory_merge import SESSION, assert_converged, get_directory, read_files, write_files
from tests.format.test_format import FROZEN, KEY, open_segment
from tests.support import helpers
from tests.support.helpers import settle

station = helpers.station
DOCUMENTS = json.loads((FROZEN / "documents.json").read_bytes())
BLOBS = {path: base64.b64decode(blob) for path, blob in DOCUMENTS["blobs"].items()}


@pytest.fixture
def agent():
    return "claude-code"


def test_a_second_reader_finds_deletions_only_in_version_3():
    versions, deleted = {}, []
    for path, blob in BLOBS.items():
        header, envelopes, *bodies = map(json.loads, open_segment(path, blob).splitlines())
        deletions = [each["id"] for each, body in zip(envelopes, bodies, strict=True) if body is None]
        assert deletions == [each["id"] for each in envelopes if each["digest"] == "deleted"]
        inherited = (versions[layout.get_segment_path(parent)] for parent in header.get("parents", ()))
        versions[path] = header["version"]
        assert versions[path] == max([3 if deletions else 1, *inherited])
        deleted += deletions
    assert deleted == ["deleted.md", "edited.md"]


def test_the_frozen_documents_merge_to_the_frozen_files(station):
    machine = station("a")
    plaintexts = {path: KEY.open_segment(path, blob) for path, blob in BLOBS.items()}
    for path, plaintext in plaintexts.items():
        machine.vault._segments.plaintexts[layout.parse_segment_name(path)] = plaintext
    machine.vault.save(machine.vault._segments.build_graph().headers)
    machine.pull()
    assert read_files(machine) == DOCUMENTS["files"]


def store_released_state(machine):
    """Give `machine` the sync state that release 2.0 stores after an import."""
    cursor = {path.name: get_change_token(path.lstat()) for path in get_directory(machine).iterdir()}
    with machine.opened() as workspace:
        workspace.pending.set_state(SESSION, SyncState("0", cursor, set(machine.graph("memory").live)))


@pytest.mark.parametrize("has_state", [True, False])
def test_the_union_that_release_2_0_wrote_is_replaced_and_not_exported(station, has_state):
    a, b = station("a"), station("b")
    write_files(a, {"MEMORY.md": "- old\n- kept\n"})
    settle(a, b)
    write_files(a, {"MEMORY.md": "- new\n- kept\n"})
    write_files(b, {"MEMORY.md": "- old\n- kept\n- added\n"})
    os.utime(get_directory(a) / "MEMORY.md", (1, 1))
    settle(a, b)
    write_files(a, {"MEMORY.md": "- old\n- new\n- kept\n- added\n"})
    if has_state:
        store_released_state(a)
    else:
        a.lose_cache()
    assert a.push() == 0
    a.pull()
    a.rollback("memory")
    a.pull()
    assert "- old" in read_files(a)["MEMORY.md"]
    a.pull(restore=True)
    assert_converged([a, b], {"MEMORY.md": "- new\n- kept\n- added\n"})


def test_a_deletion_spreads_only_if_it_follows_the_last_import_by_release_2_0(station):
    a, b = station("a"), station("b")
    write_files(a, dict.fromkeys(["MEMORY.md", "before.md", "after.md"], "text\n"))
    settle(a, b)
    write_files(a, {"before.md": None})
    store_released_state(a)
    write_files(a, {"after.md": None})
    write_files(b, {"MEMORY.md": "edited\n"})
    settle(a, b)
    assert read_files(a) == {"MEMORY.md": "edited\n"}
    assert read_files(b) == {"MEMORY.md": "edited\n", "before.md": "text\n"}


def test_a_catalog_that_found_segments_too_new_is_rebuilt(tmp_path):
    older_schema = catalog.SCHEMA.replace(f"version {segments.WITH_DELETIONS}", f"version {segments.WITH_REFERENCES}")
    with closing(Cache(tmp_path / "catalog.db", older_schema)) as cache:
        cache.set("state", "scanned")
        cache.commit()
    with closing(Cache(tmp_path / "catalog.db", catalog.SCHEMA)) as cache:
        assert cache.get("state") is None
