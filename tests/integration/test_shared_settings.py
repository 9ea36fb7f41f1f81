"""Agents' settings that several machines share through a dotfiles repository."""

import json
import os
import shlex
import subprocess

import pytest
from click.testing import CliRunner

from git_agentsync.adapters import ADAPTERS, adapter_class
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common.settings import HookCommand
from git_agentsync.cli.main import cli
from git_agentsync.install import autosync

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs symlinks, file modes and /bin/sh")


@pytest.fixture
def switch_home(tmp_path, monkeypatch):
    """Return a function that makes the named directory the home, with Claude Code and pi installed."""

    def switch(name):
        home = tmp_path / f"{name} o'neil 项目"
        for directory in (".claude", ".pi/agent/extensions"):
            (home / directory).mkdir(parents=True, exist_ok=True)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("PATH", "/usr/bin:/bin")
        return home

    return switch


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def build_hooks(agent, home, windows=False):
    return adapter_class(agent)(AgentEnv(home, {})).hooks(HookCommand(agent, windows))


def write_release_2_0_hooks(home, script_home):
    """Write Claude Code's entries as release 2.0 did in `script_home`, each followed by a hook of the user's."""
    hooks, script = build_hooks("claude-code", home), script_home / ".agent-sync/autosync/agentsync-hook"
    events = {}
    for event, entry in hooks.entries.items():
        line = shlex.join([str(script), *entry["command"].split()[1:3]]) + " 2>/dev/null || true"
        events[event] = [{"hooks": [entry | {"command": line}]}, {"hooks": [{"command": "mine"}]}]
    hooks.path.write_text(json.dumps({"hooks": events}))
    return hooks


@pytest.mark.parametrize("agent", ADAPTERS)
def test_the_hooks_are_identical_on_every_machine(agent, tmp_path):
    # These have one command for all platforms, which run it in different shells.
    is_cross_platform = agent not in ("gemini-cli", "qwen-code", "zcode")
    first, second = build_hooks(agent, tmp_path / "a"), build_hooks(agent, tmp_path / "b", windows=is_cross_platform)
    first.add()
    second.add()
    assert first.path.read_bytes() == second.path.read_bytes()


@pytest.mark.parametrize("agent", ["claude-code", "zcode"])
def test_the_command_runs_the_script_of_the_current_home_or_is_a_silent_no_op(agent, switch_home):
    home = switch_home("office")
    entry = build_hooks(agent, home).entries["Stop"]
    argv = [entry["command"], *entry["args"]] if "args" in entry else ["/bin/sh", "-c", entry["command"]]

    def run_hook():
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as hook:
            hook.stdin.write(b"x" * 300_000)  # raises BrokenPipeError unless the hook reads its input
            return hook.communicate()[0], hook.returncode

    assert run_hook() == (b"", 0)
    run_command("autosync", "on")
    (home / ".agent-sync/autosync/agentsync-hook").write_text('#!/bin/sh\ncat >/dev/null\necho "$@"\n')
    assert run_hook() == (f"{agent} turn\n".encode(), 0)


def test_on_and_off_leave_symlinked_hooks_working_for_the_other_machine(switch_home, tmp_path):
    names = {".claude/settings.json": "{}\n", ".pi/agent/extensions/git-agentsync.js": ""}
    for index, (name, text) in enumerate(names.items()):
        (tmp_path / str(index)).write_text(text)
        for machine in ("office", "home"):
            (switch_home(machine) / name).symlink_to(tmp_path / str(index))
    for machine in ("office", "home"):
        switch_home(machine)
        run_command("autosync", "on")
    for leaving, staying in (("office", "home"), ("home", "office")):
        switch_home(leaving)
        run_command("autosync", "off")
        assert (autosync.summary().on, autosync.summary().faults) == (False, [])
        home = switch_home(staying)
        assert all((home / name).is_symlink() for name in names)
        assert build_hooks("claude-code", home).is_current() and build_hooks("pi", home).is_current()
    run_command("autosync", "off", "--remove-shared")
    assert (tmp_path / "0").read_text() == "{}\n" and not (tmp_path / "1").exists()


def test_off_leaves_hooks_that_were_copied_from_another_machine(switch_home):
    hooks = build_hooks("claude-code", switch_home("home"))
    hooks.add()
    run_command("autosync", "on")
    run_command("autosync", "off")
    assert hooks.is_current()


def test_shared_hooks_do_not_turn_autosync_on(office):
    build_hooks("claude-code", office.home).add()
    office.tool("unlock")
    assert not (office.home / ".agent-sync/autosync").exists()


@pytest.mark.parametrize("writer", ["office", "home"])
def test_absolute_paths_are_replaced_at_their_index(switch_home, writer):
    script_home, home = switch_home(writer), switch_home("office")
    run_command("autosync", "on")
    hooks = write_release_2_0_hooks(home, script_home)
    assert ("Claude Code" in autosync.summary().agents) == (writer == "office")
    run_command("autosync", "on")
    expected = {event: [{"hooks": [entry]}, {"hooks": [{"command": "mine"}]}] for event, entry in hooks.entries.items()}
    assert json.loads(hooks.path.read_text()) == {"hooks": expected}


def test_the_lines_printed_for_a_read_only_file_complete_the_set_up(switch_home):
    settings_path = switch_home("office") / ".claude/settings.json"
    settings_path.write_text("{}")
    settings_path.chmod(0o444)
    output = run_command("autosync", "on", exit_code=1)
    assert settings_path.read_text() == "{}" and autosync.summary().agents == ["pi"]
    settings_path.unlink()
    settings_path.write_text(output[output.index("{") : output.rindex("}") + 1])
    assert autosync.summary().agents == ["Claude Code", "pi"]


def test_skill_install_keeps_a_symlink_and_continues_after_a_read_only_file(switch_home, tmp_path):
    home = switch_home("office")
    read_only, link = (home / store / "skills/git-agentsync/SKILL.md" for store in (".claude", ".pi/agent"))
    for path in (read_only, link):
        path.parent.mkdir(parents=True)
    read_only.touch(0o444)
    link.symlink_to(tmp_path / "SKILL.md")
    output = run_command("skill", "install", exit_code=1)
    assert link.is_symlink() and "name: git-agentsync" in link.read_text() and link.read_text() in output
    assert read_only.read_text() == ""
