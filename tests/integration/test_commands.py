"""The commands, as a user or a script calls them."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from rich.cells import cell_len

from git_agentsync.adapters import ADAPTERS
from git_agentsync.core import layout
from tests.support.machines import Machine, exchange
from tests.support.simulators import simulator

FOR_A_FRIEND = "thimble orchard cafe velvet"
NO_PASSPHRASE = {"AGENTSYNC_PASSPHRASE": None}


def renamed(machine, session, new_id):
    path = machine.sim.path(session)
    path.rename(path.with_stem(new_id))
    return new_id


def test_mistakes_get_a_cause_and_a_next_step(world, office):
    twins = [renamed(office, office.start(), f"abcd{number}") for number in range(2)]
    assert "git agentsync sessions" in office.refused("export", "nothing")
    assert all(twin in office.refused("show", "abc") for twin in twins)
    assert "no import to roll back" in office.refused("rollback", twins[0], "-y")
    assert "names no commit" in office.refused("show", "--commit=--all")
    office.tool("export", "--alias", "x", status=2)
    office.tool("prune", "--older-than", "soon", status=2)

    lone = Machine(world.folder / "lone", "app")
    assert "not in a git repository" in lone.refused("init")
    assert lone.json("sessions", "-g") == []
    lone.git("init", "--object-format=sha256", "sha256")
    assert "SHA-256" in lone.at(lone.root / "sha256").refused("init")
    lone.git("init")
    assert "git agentsync init" in lone.refused("sync")
    assert "AGENTSYNC_PASSPHRASE" in lone.refused("init", env=NO_PASSPHRASE)
    assert "no remote named" in lone.refused("init", "--ref", "--remote", "typo")
    lone.tool("init")
    assert "git remote add" in lone.refused("sync") and "git remote add" in lone.refused("export", "--push")
    lone.git("remote", "add", "origin", world.bare("late.git"))
    session = lone.start()
    lone.git("push", "-u", "origin", "main")
    assert lone.states() == {session: "synced"} and "agentsync-remote" in lone.git("config", "-l").out


def test_commands_work_from_a_subfolder(world):
    office = world.clone("office")
    office.commit("src/deep/file")
    inside = office.at(office.root / "src/deep")
    inside.tool("init")
    session = inside.start()
    inside.tool("export", "--push")
    inside.tool("doctor")
    assert inside.states() == {session: "synced"} and len(office.segments()) == 1 and office.is_clean()
    inside.tool("uninstall")
    assert layout.is_encrypted((office.root / office.segments()[0]).read_bytes()) and office.is_clean()


def test_sessions_lists_and_filters(office, home, session):
    office.sim.rename(session, "修复登录 \x1b[31mtest")
    unsent, foreign = office.start(), office.sim.start("/another/project", "other")
    gemini = simulator("gemini-cli", office.home)
    gemini.install()
    other_agent = gemini.start(str(office.root), "from gemini")
    assert office.states() == {session: "unsent", unsent: "unsent", other_agent: "unsent"}
    assert foreign in [each["id"] for each in office.json("sessions", "-g")]
    assert [each["id"] for each in office.json("sessions", "-a", "gemini-cli")] == [other_agent]
    assert len(office.json("sessions", "-n", "1")) == 1
    heading, *rows = office.tool("sessions").out.splitlines()
    assert {cell_len(row[: row.index("unsent")]) for row in rows} == {heading.index("STATE")}
    assert "\x1b" not in "".join(rows)
    office.tool("sync")
    assert "not imported" in home.tool("sync").err
    assert home.states() == {session: "synced", unsent: "synced", other_agent: "incoming"}
    assert "from gemini" in home.tool("show", other_agent).out
    assert "not one of codex" in home.refused("import", session, "-a", "codex")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_file_moves_a_store(office, home, encoding):
    (home.home / "elsewhere").mkdir()
    config = home.home / ".agent-sync/config.json"
    config.parent.mkdir(exist_ok=True)
    config.write_text('{\r\n"stores": {"claude-code": "~/elsewhere"}}', encoding=encoding)
    session = office.start()
    exchange(office, home)
    assert [path.stem for path in home.home.glob("elsewhere/projects/*/*.jsonl")] == [session]


def test_rollback_restores_the_file_and_is_not_redone(office, home, session):
    before = home.sim.snapshot()
    office.sim.turn(session, "unwanted")
    exchange(office, home)
    asked = home.tool("rollback", session[:6], status=1)
    assert "bytes appended" in asked.out and "-y" in asked.err
    home.tool("rollback", session, "-y")
    office.commit()
    exchange(office, home)
    assert home.sim.snapshot() == before and home.states() == {session: "rolled back"}
    assert "Would import" in home.tool("import", session, "--dry-run").out and home.sim.snapshot() == before
    home.tool("import", session)
    home.sim.turn(session, "only here")
    assert "continued here" in home.refused("rollback", session, "-y")
    assert home.prompts(session) == ["base", "unwanted", "only here"]


def test_what_no_pull_takes_up_again_says_to_run_the_command_again(world, office, home, session):
    office.sim.turn(session, "in a file")
    office.tool("export", session, "-o", file := world.folder / "one.json", "--plain", "-y")
    home.sim.open(session)
    for command in (["rollback", session, "-y"], ["import", file]):
        said = home.tool(*command, status=1).err
        assert "quit it; run this command again" in said and "pull" not in said
    assert "start it once; run this command again" in home.refused("resume", session, "--in", "pi", "--print")
    assert "there is no file" in home.tool("import", "missing.json", status=1).err
    home.sim.close(session)
    assert f"import {session}`" in home.tool("rollback", session, "-y").out
    home.tool("import", file)
    assert "import FILE`" in home.tool("rollback", session, "-y").out
    assert home.listed() == []


def test_an_alias_is_a_snapshot(world, office, home, session):
    office.git("add", office.write("mine.txt"))
    office.tool("export", session, "--alias", "before refactoring", "--push")
    assert office.git("status", "--porcelain").out == "A  mine.txt\n"
    office.sim.turn(session, "later")
    exchange(office, home)
    for _ in range(2):
        home.tool("import", "before refactoring")
    (copy,) = set(home.listed()) - {session}
    assert (home.prompts(copy), home.prompts(session)) == (["base"], ["base", "later"])
    assert copy in home.tool("resume", "before refactoring", "--print").out.split()
    assert "later" not in home.tool("show", "before refactoring").out
    log = home.json("log", session)
    assert [(each["alias"], bool(each["commit"])) for each in log] == [(None, True), ("before refactoring", True)]


@pytest.mark.parametrize("mode", [[], ["--ref"]])
def test_show_the_turns_that_led_to_a_commit(world, mode):
    office = world.first(*mode)
    office.sim.clock_offset = 100
    session = office.start("first")
    for number, prompt in enumerate(["rm -rf build", "third"], 1):
        office.commit(None, None, f"--date={int(time.time()) + number * 100 + 50} +0000")
        office.sim.clock_offset += 100
        office.sim.turn(session, prompt)
    steps = office.json("show", "--commit", "HEAD")["steps"]
    assert [step["text"] for step in steps if step["kind"] == "user"] == ["rm -rf build"]
    assert office.json("show", session, "--risk", "destructive")["steps"] == []
    assert len(office.json("show", session, "--risk", "readOnly")["steps"]) == 3


def test_search_finds_what_any_machine_said(office, home, session):
    office.sim.turn(session, "请修复 the  Straße\nparser", output="needle in the output")
    exchange(office, home)
    for text in ("修复", "STRASSE parser", "needle"):
        assert [each["id"] for each in home.json("search", text)] == [session]
    assert home.json("search", "%") == [] and home.json("search", "fresh") == []
    home.sim.turn(session, "x" * 500 + " fresh")
    assert "fresh" in home.json("search", "fresh")[0]["snippet"]


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in agent is a shell script")
def test_resume_starts_the_agent_in_the_sessions_folder(office, home):
    office.commit("web/index.html")
    session = office.sim.start(str(office.root / "web"), "base")
    home.git("config", "agentsync.auto", "off")
    exchange(office, home)
    assert "not on PATH" in home.refused("resume")
    agent = home.write("../bin/claude", '#!/bin/sh\necho "$PWD $*"\nexit 7\n', executable=True)
    started = home.tool("resume", env={"PATH": f"{agent.parent}:{home.env['PATH']}"}, status=7)
    assert started.out == f"{home.root / 'web'} --resume {session}\n"


@pytest.mark.parametrize("source", sorted(ADAPTERS))
@pytest.mark.sample(1)
def test_every_agent_continues_in_every_other(world, source):
    office = world.first(agent=source)
    session = office.start("first")
    office.sim.turn(session, "second", output="printed")
    before = office.sim.snapshot()
    for target in sorted(ADAPTERS.keys() - {source}):
        sim = simulator(target, office.home)
        sim.install()
        sim.start(str(office.root), "in use")
        words = office.tool("resume", session, "--in", target, "--print").out.split()
        (made,) = set(sim.listed(str(office.root))) & set(words)
        assert sim.model_sees(made) == ["first", "re: first", "second", "re: second"]
        assert "printed" in office.tool("show", made).out
    assert office.sim.snapshot() == before


def test_portable_files(world, office):
    sessions = [office.start("a secret prompt") for _ in range(2)]
    files = [world.folder / f"{number}.json" for number in range(2)]
    for session, file in zip(sessions, files, strict=True):
        assert "AGENTSYNC_NEW_PASSPHRASE" in office.refused("export", session, "-o", file)
        office.tool("export", session, "-o", file, env={"AGENTSYNC_NEW_PASSPHRASE": FOR_A_FRIEND})
    envelope = json.loads(files[0].read_bytes())
    fields = "format formatVersion agent sessionId alias exportedAt encrypted alg kdf kdfParams salt nonce ciphertext"
    assert list(envelope) == fields.split() and b"secret" not in files[0].read_bytes()

    friend = Machine(world.folder / "friend", "no repository")
    assert "wrong passphrase" in friend.tool("import", files[0], status=1).err
    friend.passphrase = FOR_A_FRIEND
    cases = {"changed": envelope | {"alias": "x"}, "upgrade": envelope | {"formatVersion": 2}}
    cases |= {
        "npm tool agent-sync": {"format": "agent-sync"},
        "not a session file": [1],
        "Argon2": envelope | {"kdfParams": {"passes": 99}},
    }
    for message, content in cases.items():
        assert message in friend.tool("import", friend.write("bad.json", json.dumps(content)), status=1).err
    assert friend.listed() == []
    friend.tool("import", *files)
    assert sorted(friend.listed()) == sorted(sessions)
    assert "Nothing new" in friend.tool("import", files[0]).out

    friend.sim.turn(sessions[0], "friend")
    office.sim.turn(sessions[0], "office")
    assert "-y" in friend.refused("export", sessions[0], "-o", files[0], "--plain")
    assert "git would commit" in office.refused("export", sessions[0], "-o", "chat.json", "--plain", "-y")
    friend.tool("export", sessions[0], "-o", files[0], "--plain", "-y", env=NO_PASSPHRASE)
    office.tool("import", files[0], env=NO_PASSPHRASE)
    assert sorted(office.prompts(sessions[0])) == ["a secret prompt", "friend", "office"]
    office.tool("rollback", sessions[0], "-y")
    assert office.prompts(sessions[0]) == ["a secret prompt", "office"]


def test_the_skill_goes_to_installed_agents(office):
    office.tool("skill", "install")
    assert "unlock" in (office.home / ".claude/skills/git-agentsync/SKILL.md").read_text()
    assert not (office.home / ".gemini").exists()


def test_the_demo_touches_no_store(world):
    machine = Machine(world.folder / "user", "anywhere")
    said = machine.tool("demo", env={"CLAUDE_CONFIG_DIR": str(machine.home / ".claude")}).out
    assert layout.BLOB_MAGIC.hex() in said and "imported 1 session" in said and "Freezing the clock" in said
    assert machine.sim.snapshot() == {} and not (machine.home / ".agent-sync").exists()


def test_an_empty_list_names_the_option_that_emptied_it(office, session):
    assert "leave out --since" in office.tool("sessions", "--since", "2999-01-01").out
    assert "No codex sessions" in office.tool("sessions", "-a", "codex").out


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_zsh_completes_more_than_once(world):
    machine = Machine(world.folder / "user", "anywhere")
    machine.tool("shell-setup")
    script = """fpath=(~/.local/share/zsh/site-functions); autoload _git-agentsync
        _describe() { print -l $completions_with_descriptions }; compdef() { }
        words=(agentsync res) CURRENT=2; _git-agentsync; _git-agentsync; true"""
    assert machine.run(shutil.which("zsh"), "-fc", script).out.count("resume:") == 2


def test_the_shipped_manual_is_current(world):
    machine = Machine(world.folder / "user", "anywhere")
    shipped = Path(__file__).parents[2] / "docs/git-agentsync.1"
    current = machine.run(sys.executable, shipped.with_name("make_manual.py")).out
    assert machine.tool("shell-setup", "--print", "man").out == current


@pytest.mark.skipif(
    not os.path.exists("/usr/share/bash-completion/completions/git") or not shutil.which("man"),
    reason="needs man and git's completion",
)
def test_help_and_completion_through_git(world):
    machine = Machine(world.folder / "user", "anywhere")
    machine.tool("shell-setup")
    assert "older" in machine.tool("--help", env={"MANPATH": str(machine.home / ".local/share/man")}).out
    script = """. /usr/share/bash-completion/completions/git; . ~/.local/share/bash-completion/completions/git-agentsync
        COMP_WORDS=(git agentsync export --al) COMP_CWORD=3; __git_wrap__git_main; echo "${COMPREPLY[@]}" """
    assert machine.run("bash", "-c", script).out.split() == ["--all", "--alias"]


def test_hooks_load_no_library_that_only_commands_need(office, session):
    code = "import sys, git_agentsync.filter; from git_agentsync.hook import jobs, pull, push; print(*sys.modules)"
    loaded = set(office.run(sys.executable, "-c", code).out.split())
    assert "git_agentsync.hook" in loaded
    assert not loaded & {"click", "rich", "jinja2", "tree_sitter", "pygit2", "argon2", "zxcvbn"}
