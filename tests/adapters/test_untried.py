"""What an adapter says of a store that a later release of its agent has written."""

import json
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from git_agentsync.adapters import ADAPTERS
from git_agentsync.adapters.common.tried import Tried
from tests.real.lab import AGENTS, PACKAGES

every_agent = pytest.mark.parametrize("agent", sorted(ADAPTERS))


@every_agent
def test_nothing_is_said_of_the_tried_version_or_of_no_store(station):
    a = station("a")
    session = a.sim.start(a.root, "base")
    a.sim.compact(session, "summary")
    a.sim.turn(session, "mistake")
    a.sim.rewind(session, "again")
    a.sim.rename(session, "a title")
    a.sim.tear(session)
    assert a.adapter.untried() == station("b", installed=False).adapter.untried() == ""


@every_agent
def test_a_later_version_and_a_new_type_are_named(station):
    a = station("a")
    session = a.sim.start(a.root, "base")
    adapter = a.adapter
    if adapter.store.is_dir():
        line = "999.1.0-beta"
        for name in reversed(adapter.tried.version_at.split(".")):
            line = {name: line}
        with open(adapter.find(session).location, "a") as file:
            file.write(json.dumps(line | {"type": "hologram"}) + "\n")
    else:
        with closing(sqlite3.connect(adapter.store)) as db, db:
            db.execute("update session set version = '999.1.0-beta'")
            db.execute("""update part set data = '{"type":"hologram"}'""")
    said = a.adapter.untried()
    assert "version 999.1.0" in said and f"tried with {adapter.tried.version}" in said
    assert "(hologram)" in said


@pytest.mark.parametrize(
    ("agent", "line", "named"),
    [
        ("pi", {"type": "session", "version": 4}, "format-4"),
        ("gemini-cli", {"$splice": {}}, "$splice"),
        ("copilot-cli", {"type": "session.dreamed"}, "session.dreamed"),
    ],
)
def test_a_new_format_or_edit_is_named(station, line, named):
    a = station("a")
    with open(a.adapter.find(a.sim.start(a.root, "base")).location, "a") as file:
        file.write(json.dumps(line) + "\n")
    assert f"({named})" in a.adapter.untried()


@pytest.mark.parametrize(("agent", "program"), [("pi", "pi"), ("gemini-cli", "gemini")])
def test_the_installed_version_counts_where_logs_name_none(station, tmp_path, agent, program):
    a, package = station("a"), tmp_path / "npm/node_modules" / PACKAGES[agent]
    package.mkdir(parents=True)
    (tmp_path / "npm" / (program + ".cmd" * (os.name == "nt"))).touch(0o755)
    a.env["PATH"] = str(tmp_path / "npm")
    tried = a.adapter.tried.version
    for version, said in (
        (tried, ""),
        ("999.0.1", f"version 999.0.1 is installed; this release was tried with {tried}"),
    ):
        (package / "package.json").write_text(json.dumps({"version": version}))
        assert a.adapter.untried() == said


@pytest.mark.parametrize("agent", AGENTS)
def test_the_tried_version_is_the_pinned_one(station, agent):
    pins = json.loads((Path(__file__).parents[1] / "real/lab/package.json").read_text())["dependencies"]
    assert station("a").adapter.tried.version == pins[PACKAGES[agent]]


def test_versions_are_compared_as_numbers_and_no_text_is_repeated():
    tried = Tried("1.9.0", "user")
    assert tried.differences(["1.8.12", "1.9.0-nightly", "local", None, 3], ["user", None, {}]) == ""
    assert re.search(r"version 1\.10\.0 and .*\(\?\)", tried.differences(["1.10.0"], ["a secret\x1b[2J"]))
