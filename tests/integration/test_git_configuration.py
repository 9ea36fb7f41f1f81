"""What the set-up writes into git's configuration, and what removing it leaves in other clones."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from git_agentsync.install.global_config import INCLUDE_LINES
from tests.support.machines import BARE_PATH, GIT_VERSION, Machine

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="runs sh and makes symlinks")
LOGGING_HOOK = '#!/bin/sh\nbasename "$PWD" >>"$HOME/hooks.log"\n'
REMOVE_SCRIPT = ("sh", ".git/agentsync/hooks/remove")


@pytest.fixture
def init_options():
    return ["--ref"]


def read_repository_config(machine):
    lines = machine.git("config", "--list", "--show-scope").out.splitlines()
    return [line for line in lines if line.startswith(("local", "worktree"))]


def set_up_with_hooks_path(machine):
    machine.git("add", machine.write(".githooks/pre-push", LOGGING_HOOK, executable=True))
    machine.commit()
    machine.git("config", "core.hooksPath", ".githooks")
    config = read_repository_config(machine)
    machine.tool("init", "--ref")
    return config


def assert_both_hooks_run(checkout):
    (log := checkout.home / "hooks.log").unlink(missing_ok=True)
    checkout.start()
    assert "agentsync: sent" in checkout.git("push").err and log.read_text() == f"{checkout.root.name}\n"


def test_a_hooks_path_needs_no_include_in_any_worktree(world):
    office = world.clone("office")
    config = set_up_with_hooks_path(office)
    office.git("config", "core.hooksPath", ".githooks")  # as Husky does at each `npm install`
    assert "error" not in office.git("worktree", "add", office.home / "linked").err
    linked = office.at(office.home / "linked")
    assert_both_hooks_run(linked)
    assert not any("\tinclude" in line for line in read_repository_config(office) + read_repository_config(linked))

    office.git("-c", f"core.hooksPath={os.devnull}", "worktree", "add", office.home / "unhooked")
    unhooked = office.at(office.home / "unhooked")
    (unhooked if GIT_VERSION >= (2, 54) else office).commit()
    assert_both_hooks_run(unhooked)

    office.tool("uninstall")
    assert [line for line in read_repository_config(linked) if "\tbranch." not in line] == [
        line for line in config if "\tbranch." not in line
    ]


@pytest.mark.parametrize("layout", ["bare", "submodule"])
def test_linked_worktrees_work_where_the_configuration_describes_the_main_one(world, layout):
    office = world.clone("office")
    office.commit()
    office.git("push")
    if layout == "bare":
        office.git("clone", "--bare", world.remote, office.home / "bare.git")
        office.at(office.home / "bare.git").git("worktree", "add", "../main", "main")
    else:
        office.git("submodule", "add", world.remote, "main")
    main = office.at((office.home if layout == "bare" else office.root) / "main")
    set_up_with_hooks_path(main)
    assert "fatal" not in main.git("worktree", "add", office.home / "linked").err
    for checkout in (main, office.at(office.home / "linked")):
        assert checkout.git("rev-parse", "--show-toplevel").out.strip() == str(checkout.root)
        assert_both_hooks_run(checkout)


@pytest.mark.parametrize(
    "command",
    [REMOVE_SCRIPT, (*REMOVE_SCRIPT, "lock"), ("git", "agentsync", "lock"), ("git", "agentsync", "uninstall")],
    ids=["script", "script lock", "lock", "uninstall"],
)
@pytest.mark.parametrize("init_options", [[]])
def test_removal_in_a_copy_leaves_the_original_unlocked(office, command):
    office.commit(".agent_sync/notes.md", "notes\n")
    office.git("worktree", "add", office.home / "linked")
    copy = office.at(shutil.copytree(office.root, office.home / "copy", symlinks=True))
    copy.run(*command)
    assert (office.state / "keyring.json").exists()
    assert (office.home / "linked/.agent_sync/notes.md").read_text() == "notes\n"
    assert copy.json("status") == {"locked": True}


def test_the_script_removes_the_key_of_a_moved_clone_but_not_from_its_earlier_copy(office):
    keyring = office.state / "keyring.json"
    copy = office.at(shutil.copytree(office.root, office.home / "copy", symlinks=True))
    moved = office.at(office.root.rename(office.home / "moved"))
    moved.git("push")
    copy.run(*REMOVE_SCRIPT)
    assert keyring.exists()
    office.at(moved.root.rename(office.home / "moved again")).run(*REMOVE_SCRIPT)
    assert not keyring.exists()


@pytest.mark.parametrize("location", ["the same environment", "PATH", "~/.local/bin"])
def test_hooks_find_an_installation_that_has_moved(office, location):
    program, old_python = Path(sys.executable).with_name("git-agentsync"), "/gone/python"
    if location == "the same environment":
        old_python = sys.executable
    if location == "~/.local/bin":
        (office.home / ".local/bin").mkdir(parents=True, exist_ok=True)
        (office.home / ".local/bin/git-agentsync").symlink_to(program)
    if location != "PATH":
        office.env["PATH"] = BARE_PATH
    tool = office.root / ".git/agentsync/tool"
    stale_record = f"{old_python}\n/gone/__init__.py\n" + tool.read_text().split("\n", 2)[2]
    for path in (tool, office.home / ".agent-sync/tool"):
        path.write_text(stale_record)
    office.start()
    assert "sent 1 session" in office.git("push").err and "/gone/" not in tool.read_text()


def set_up_globally(world, machine, command):
    return machine.tool(command, "-g", "--remote", world.folder / "private.git", machine.root)


def clone_and_check_joined(world, machine, name):
    assert "warning" not in machine.git("clone", world.remote, name).err
    clone = machine.at(machine.root / name)
    assert not any("\tinclude" in line for line in read_repository_config(clone))
    return (clone.root / ".git/agentsync/unlocked").exists()


@pytest.fixture
def desk(world):
    author = world.clone("author")
    author.commit()
    author.git("push")
    world.bare("private.git")
    return Machine(world.folder / "desk", "code")


def test_machines_share_one_global_configuration(world, desk):
    laptop, config = Machine(world.folder / "laptop", "projects"), desk.home / ".gitconfig"
    (laptop.home / ".gitconfig").unlink()
    (laptop.home / ".gitconfig").symlink_to(config)
    expected = f"{config.read_text()}{INCLUDE_LINES}\n"
    set_up_globally(world, desk, "init")
    assert not clone_and_check_joined(world, laptop, "before")
    set_up_globally(world, laptop, "unlock")
    assert clone_and_check_joined(world, laptop, "during")
    laptop.tool("uninstall", "-g")
    assert not clone_and_check_joined(world, laptop, "after") and clone_and_check_joined(world, desk, "app")
    assert config.read_text() == expected


def test_an_unwritable_global_configuration_gets_the_lines_by_hand(world, desk):
    config = desk.home / ".gitconfig"
    (desk.home / ".gitconfig.lock").touch()  # unlike a file mode, this also stops root
    desk.git("clone", world.remote, "existing")
    assert INCLUDE_LINES in set_up_globally(world, desk, "init").err
    assert (desk.root / "existing/.git/agentsync/unlocked").exists()
    assert INCLUDE_LINES in desk.tool("sync", "-g").err and INCLUDE_LINES in desk.tool("status", "-g").err
    config.write_text(f"{config.read_text()}{INCLUDE_LINES}\n")
    assert clone_and_check_joined(world, desk, "new") and INCLUDE_LINES not in desk.tool("status", "-g").err


def test_a_joined_clone_follows_the_global_attributes_file(world, desk):
    set_up_globally(world, desk, "init")
    clone_and_check_joined(world, desk, "app")
    clone = desk.at(desk.root / "app")
    assert clone.git("check-attr", "-a", "README").out == ""
    desk.git("config", "--global", "core.attributesFile", desk.write("../attributes", "README marked\n"))
    desk.tool("sync", "-g")
    assert clone.git("check-attr", "-a", "README").out == "README: marked: set\n"
