"""Putting autosync's hooks into agents' settings, and taking them out."""

import json
import os

import pytest

from git_agentsync.adapters import ADAPTERS, adapter_class
from git_agentsync.adapters.base import AgentEnv
from git_agentsync.adapters.common import jsonc
from git_agentsync.adapters.common.settings import HookCommand, HookSettings
from git_agentsync.errors import AgentsyncError

COMMAND, ON_WINDOWS = HookCommand("agent", windows=False), HookCommand("agent", windows=True)
THEIRS = [
    "{}",
    "{\n}\n",
    '\ufeff{\r\n\t"model": "x" // "hooks": {\r\n}\r\n',
    '// top\n{ /* a */ "a": "//\\ud800", "hooks": { // none yet\n }, }',
    '{"hooks": {"Stop": []}}',
    '{"hooks": {"Stop": [ // mine\n {"hooks": [{"command": "say done"}]}, // last\n]}, "z": 1.50}',
    *(
        json.dumps({"hooks": {"Stop": [{"hooks": [{"command": command}]}]}})
        for command in (
            "~/bin/my-agentsync-hook.sh",
            "~/bin/agentsync-hook agent turn",
            "make lint; git agentsync sync --session-end",
            "make lint; python -E -P -m git_agentsync sync --session-end",
            "make lint; ~/.agent-sync/autosync/agentsync-hook agent turn",
            "echo it's agentsync-hook",
            "",
        )
    ),
]


def hooks_of(agent, home, command=COMMAND):
    return adapter_class(agent)(AgentEnv(home, {})).hooks(command)


def holding(hooks, text):
    hooks.path.parent.mkdir(parents=True, exist_ok=True)
    hooks.path.write_bytes(text.encode())
    return hooks


@pytest.mark.parametrize("command", [COMMAND, ON_WINDOWS])
@pytest.mark.parametrize("agent", ADAPTERS)
def test_each_agent_has_hooks_that_come_and_go(agent, command, tmp_path):
    hooks = hooks_of(agent, tmp_path, command)
    assert not (hooks.is_present() or hooks.is_current())
    found = hooks.add()
    assert hooks.is_present() and hooks.is_current() and "turn" in hooks.path.read_text("utf-8")
    moved = hooks_of(agent, tmp_path, HookCommand("renamed", windows=False))
    assert not moved.is_current()
    found = moved.add(found)
    assert moved.is_current() and not hooks.is_current()
    moved.remove(found)
    assert not hooks.path.exists()


@pytest.mark.parametrize("text", THEIRS)
def test_the_users_settings_come_back_byte_for_byte(text, tmp_path):
    hooks = holding(hooks_of("claude-code", tmp_path), text)
    found = hooks.add(hooks.add())
    theirs = jsonc.parse(text.lstrip("\ufeff")).get("hooks", {}).get("Stop", [])
    assert jsonc.read(hooks.path)["hooks"]["Stop"] == [*theirs, {"hooks": [hooks.entries["Stop"]]}]
    hooks.remove(found)
    assert hooks.path.read_bytes() == text.encode()


def test_what_the_user_added_meanwhile_stays(tmp_path):
    hooks = hooks_of("claude-code", tmp_path)
    found = hooks.add()
    settings = json.loads(hooks.path.read_text("utf-8"))
    settings["hooks"]["Stop"][0]["hooks"].append({"command": "mine"})
    holding(hooks, json.dumps(settings | {"model": "x"}).replace('"SessionEnd"', '// why\n"SessionEnd"'))
    hooks.remove(found)
    assert jsonc.read(hooks.path) == {"hooks": {"Stop": [{"hooks": [{"command": "mine"}]}]}, "model": "x"}
    assert "// why" in hooks.path.read_text()


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"hooks": []}', '{"hooks": null}', '{"hooks": {"Stop": {}}}', '{"a": 1, "a": 2}', "{} x", "{1: 2}"],
)
def test_a_file_of_another_shape_is_named_and_left(text, tmp_path):
    hooks = holding(hooks_of("claude-code", tmp_path), text)
    with pytest.raises(AgentsyncError, match=r"settings\.json cannot be edited safely"):
        hooks.add()
    assert hooks.path.read_text() == text


@pytest.mark.parametrize(
    ("agent", "text"),
    [
        ("claude-code", '{"disableAllHooks": true}'),
        ("gemini-cli", '{"hooksConfig": {"enabled": false}}'),
        ("zcode", '{"hooks": {"enabled": false}}'),
        ("zcode", '{"hooks": {"events": {"Stop": [{"hooks": [{"command": "dormant"}]}]}}}'),
    ],
)
def test_hooks_that_are_turned_off_stay_off(agent, text, tmp_path):
    hooks = holding(hooks_of(agent, tmp_path), text)
    with pytest.raises(AgentsyncError, match="turned off"):
        hooks.add()
    assert hooks.path.read_text() == text


@pytest.mark.parametrize("text", ['{"model": "x"}', '{"hooks": {"enabled": true}}'])
def test_zcodes_switch_is_put_back(text, tmp_path):
    hooks = holding(hooks_of("zcode", tmp_path), text)
    found = hooks.add()
    assert jsonc.read(hooks.path)["hooks"]["enabled"] is True
    hooks.remove(found)
    assert hooks.path.read_text() == text


def test_a_plug_in_of_the_same_name_is_left(tmp_path):
    hooks = holding(hooks_of("opencode", tmp_path), "mine")
    with pytest.raises(AgentsyncError, match="not ours"):
        hooks.add()
    hooks.remove()
    assert hooks.path.read_text() == "mine"


@pytest.mark.skipif(os.name == "nt", reason="needs links and modes")
def test_a_linked_file_keeps_its_link_and_mode(tmp_path):
    (real := tmp_path / "dotfile").write_text("{}")
    real.chmod(0o640)
    (link := tmp_path / "settings.json").symlink_to(real)
    HookSettings(link, {"Stop": {"command": "agentsync-hook"}}).add()
    assert link.is_symlink() and "Stop" in real.read_text() and real.stat().st_mode & 0o777 == 0o640
