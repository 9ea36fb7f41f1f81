"""What release 2.0 set up keeps working when the installation's paths change. `tests/format/released` has it."""

import json
import sys

import pytest

import git_agentsync
from git_agentsync.install.global_config import INCLUDE_LINES
from tests.support import released
from tests.support.machines import BARE_PATH

pytestmark = [pytest.mark.git, pytest.mark.skipif(sys.platform != "linux", reason="the clones were made on Linux")]
OLD_PYTHON, OLD_PACKAGE = "/gone/bin/python", "/gone/lib/python3.11/site-packages/git_agentsync/__init__.py"


@pytest.fixture
def directory():
    with released.create_output_directory() as directory:
        yield directory


def list_includes(machine):
    return machine.git("config", "--local", "--get-regexp", "^include", status=None).out.splitlines()


def count_segments(office):
    """Count the segments on the sync remote."""
    parent = office.home.parent
    remote = parent / ("private.git" if parent.name == "global" else "remote.git")
    return office.git("--git-dir", remote, "rev-list", "--objects", "--glob=refs/agentsync").out.count(".jsonl")


@pytest.mark.parametrize("mode", released.MODES_2_0)
def test_one_command_anywhere_repairs_every_clone(directory, mode):
    office, ids = released.unpack_2_0(mode, directory, OLD_PYTHON, OLD_PACKAGE)
    locked, segment_count = office.at(office.home / "code/locked"), count_segments(office)
    assert office.at(office.home).tool("shell-setup").err == ""

    office.env["PATH"] = locked.env["PATH"] = BARE_PATH
    office.git("pull")
    assert office.prompts(ids["incoming"]) == ["base", "from the laptop"]
    office.git("push")
    assert count_segments(office) == segment_count + 1 and office.is_clean()
    assert (office.home / "hooks.log").read_text() == "pre-push\n"
    assert list_includes(office) == list_includes(locked) == []
    assert "agentsync:" not in locked.git("push").err and not (locked.state / "keyring.json").exists()


def test_the_global_configuration_is_migrated_and_new_clones_join(directory):
    office, _ = released.unpack_2_0("global", directory, OLD_PYTHON, OLD_PACKAGE)
    other_machine = ("includeIf.gitdir:/Users/me/code/**/.git.path", "/Users/me/.agent-sync/global/new.gitconfig")
    office.git("config", "--global", *other_machine)
    office.tool("status", "-g")
    config = (office.home / ".gitconfig").read_text()
    assert INCLUDE_LINES in config and other_machine[1] in config and str(office.home) not in config

    office.git("clone", (office.home.parent / "remote.git").as_uri(), "../new")
    assert office.at(office.home / "code/new").git("config", "agentsync.global").out == "true\n"
    hidden = office.at(office.home / "code/.hidden/app")
    hidden.commit()
    assert list_includes(hidden) == [] and not (hidden.root / ".git/agentsync").exists()


@pytest.mark.slow
def test_autosync_sends_after_one_command(directory):
    office, _ = released.unpack_2_0("default", directory, OLD_PYTHON, OLD_PACKAGE)
    segment_count = count_segments(office)
    office.at(office.home).tool("shell-setup")
    (group,) = json.loads((office.home / ".claude/settings.json").read_text())["hooks"]["Stop"]
    office.run("sh", "-c", group["hooks"][0]["command"])
    office.wait_for_background()
    assert count_segments(office) == segment_count + 1


def test_an_upgrade_at_the_same_paths_needs_no_command(directory):
    office, ids = released.unpack_2_0("ref", directory, sys.executable, git_agentsync.__file__)
    office.git("pull")
    assert office.prompts(ids["incoming"]) == ["base", "from the laptop"] and list_includes(office) == []
    assert "sent 1 session" in office.git("push").err and (office.home / "hooks.log").read_text() == "pre-push\n"
