"""Claude Code and Git LFS behave in a clone that is set up as they do in any other."""

import pytest

from tests.real.lab import RealAgent
from tests.real.lab.bench import MODULES, NODE

pytestmark = pytest.mark.real


@pytest.mark.parametrize("setup", ["init", "init -g", "husky"])
def test_claude_code_sends_the_git_status_to_its_model(world, setup):
    office = world.clone("office")
    office.commit()
    office.git("push")
    if setup == "husky":
        office.run(NODE, MODULES / "husky/bin.js")
    office.tool("init", *(["-g", "--remote", world.bare("private.git"), office.home] if setup == "init -g" else []))
    if setup == "husky":
        office.run(NODE, MODULES / "husky/bin.js")
    office.write("untracked-marker.txt")
    agent = RealAgent("claude-code", office.home, office.root)
    agent.chat("hello")
    assert "untracked-marker.txt" in agent.saw and "sent 1 session" in office.git("push").err


@pytest.mark.parametrize("situation", ["moved", "linked worktree", "hooks path", "uninstalled"])
def test_git_lfs_installs_after_init_and_uploads(world, situation):
    office = world.clone("office")
    office.commit()
    if situation == "hooks path":
        office.git("config", "core.hooksPath", ".githooks")
    office.tool("init", "--ref")
    old_root = office.root
    if situation == "moved":
        office = office.at(office.root.rename(office.home / "moved"))
    if situation == "linked worktree":
        office.git("worktree", "add", office.home / "linked")
        office = office.at(office.home / "linked")
    office.git("lfs", "install")
    office.git("lfs", "track", "--lockable", "*.bin")
    office.git("add", ".gitattributes")
    office.commit("large.bin")
    if situation != "hooks path":
        assert not (office.root / "large.bin").stat().st_mode & 0o200  # the work of its post-commit hook
    if situation == "uninstalled":
        office.tool("uninstall")
    office.start()
    assert ("sent 1 session" in office.git("push").err) == (situation != "uninstalled")
    assert any(path.is_file() for path in (world.remote / "lfs/objects").rglob("*"))
    assert old_root.exists() == (situation != "moved")


def test_hooks_run_in_a_worktree_that_claude_code_adds(world):
    office = world.clone("office")
    office.git("add", office.write(".husky/pre-commit", 'echo ran >"$HOME/hooks.log"\n'))
    office.commit()
    office.run(NODE, MODULES / "husky/bin.js")
    office.tool("init", "--ref")
    office.tool("autosync", "on")
    agent = RealAgent("claude-code", office.home, office.root)
    with agent.bench("hello") as bench:
        agent.driver.chat(bench, None, "--worktree", "topic")
    office.wait_for_background()
    office.at(office.root / ".claude/worktrees/topic").commit()
    assert (office.home / "hooks.log").exists()
