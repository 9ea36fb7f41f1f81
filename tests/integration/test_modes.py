"""What commits and the working tree get in each mode."""

import pytest

from git_agentsync.core import layout
from tests.support.machines import exchange


@pytest.mark.default_wait
def test_switching_modes_loses_nothing(world, office, home, session):
    office.tool("init", "--ref")
    assert office.git("ls-files").out.count("\n") == 2 and not (office.root / layout.SYNC_DIRECTORY).exists()
    office.sim.turn(session, "on the ref")
    exchange(office, home)
    home.sim.turn(session, "at home")
    home.commit()
    assert home.segments() == [] and home.is_clean()
    exchange(home, office)

    office.tool("init")
    office.tool("export", "--all")
    office.commit()
    office.git("push")
    world.on_remote("update-ref", "-d", layout.VAULT_REF)
    assert world.join("laptop").prompts(session) == ["base", "on the ref", "at home"]

    private = world.bare("private.git")
    office.tool("init", "--ref", "--remote", private)
    office.git("push")
    assert world.join("fourth", unlock=["--remote", private]).prompts(session) == ["base", "on the ref", "at home"]


def changed_files(machine, revision="HEAD"):
    return machine.git("show", "--name-only", "--format=", revision).out.split()


def is_sealed(machine):
    forms = {layout.is_encrypted((machine.root / path).read_bytes()) for path in machine.segments()}
    assert len(forms) == 1
    return forms.pop()


def export_and_commit(machine, *args):
    said = machine.tool("export", *args).said
    machine.git("commit", "-m", "sessions")
    return said


@pytest.mark.default_wait
def test_a_commit_is_only_the_code(office, home, session):
    office.sim.turn(session, "a needle")
    assert "agentsync" not in office.commit("code.txt").said
    exchange(office, home)
    assert changed_files(office) == ["code.txt"] and home.prompts(session) == ["base", "a needle"]
    for machine in (office, home):
        stored = b"".join(path.read_bytes() for path in machine.root.rglob("*") if path.is_file())
        assert b"needle" not in stored and session.encode() not in stored


def test_everyday_commands_start_no_python_on_a_branch_with_no_segment_file(office, session):
    tool = office.root / ".git/agentsync/tool"
    spy = office.write("../spy", '#!/bin/sh\necho "$*" >>"$HOME/started"\n', executable=True)
    tool.write_text(f"{spy}\n" + tool.read_text().split("\n", 1)[1])
    office.sim.turn(session, "more")
    office.git("switch", "-c", "topic")
    office.commit()
    for command in (["status"], ["switch", "main"], ["merge", "topic"], ["stash"], ["log", "-p"], ["pull"]):
        office.git(*command)
    assert not (office.home / "started").exists()


@pytest.mark.default_wait
def test_an_export_is_readable_here_and_arrives_without_the_ref(world, office, home):
    wanted, other = office.start("wanted"), office.start("other")
    office.git("push")
    office.sim.turn(wanted, "second")
    export_and_commit(office, wanted)
    office.git("push", "--no-verify")
    world.on_remote("update-ref", "-d", layout.VAULT_REF)
    home.git("pull")
    assert home.listed() == [wanted] != [other] and home.prompts(wanted) == ["wanted", "second"]
    assert not is_sealed(office) and not is_sealed(home) and home.is_clean() and b"wanted" not in world.everything()


@pytest.mark.default_wait
def test_export_with_no_id_takes_new_turns_and_updates_what_the_branch_has(office, home, session):
    kept = office.start("kept")
    export_and_commit(office)
    assert len(office.segments()) == 1
    exchange(office, home)
    home.sim.turn(kept, "at home")
    exchange(home, office)
    export_and_commit(office)
    assert len(office.segments()) == 2 and "Nothing new" in office.tool("export").out


def test_no_git_command_prints_a_transcript(office):
    office.start("a needle")
    export_and_commit(office)
    (path,) = office.segments()
    commands = (["show"], ["diff", "HEAD~"], ["log", "--all", "-p"], ["show", f"HEAD:{path}"], ["grep", "needle"])
    for command in (*commands, ["format-patch", "--stdout", "-1"], ["blame", path], ["log", "-p", "--text"]):
        assert "needle" not in office.git(*command, status=None).said, command


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        ("Cargo.toml", "[package]\n", '[package]\nexclude = [".agent_sync"]\n'),
        ("app.gemspec", "s.files = `git ls-files`.split\n", "s.files = all.grep_v(/.agent_sync/)\n"),
        (".vercelignore", "dist\n", "dist\n.agent_sync\n"),
        ("MANIFEST.in", "graft .\n", "graft .\nprune .agent_sync\n"),
        ("package.json", '{"files": ["**/*"]}', '{"files": ["lib"]}'),
    ],
)
@pytest.mark.sample(2)
@pytest.mark.default_wait
def test_files_stay_sealed_where_a_packager_would_ship_them(office, home, name, content, cure):
    office.commit(name, content)
    session = office.start()
    assert name in export_and_commit(office)
    exchange(office, home)
    assert is_sealed(office) and is_sealed(home) and home.listed() == [session]
    office.commit(name, cure)
    exchange(office, home)
    assert not is_sealed(office) and not is_sealed(home) and office.is_clean() and home.is_clean()


@pytest.mark.parametrize("name", ["Cargo.toml", "deploy/Dockerfile", ".npmignore"])
@pytest.mark.sample(1)
@pytest.mark.default_wait
def test_readable_files_are_sealed_when_a_packager_comes_later(office, home, name):
    office.start()
    export_and_commit(office)
    exchange(office, home)
    assert not is_sealed(home)
    office.commit(name)
    exchange(office, home)
    assert is_sealed(office) and is_sealed(home) and office.is_clean() and home.is_clean()


def test_files_stay_sealed_on_a_branch_that_lacks_our_ignore_lines(office):
    office.git("switch", "-c", "topic")
    office.start()
    export_and_commit(office)
    office.git("switch", "main")
    office.tool("init", "--ref")
    office.git("merge", "--no-edit", "topic")
    assert is_sealed(office) and office.is_clean()
    office.git("switch", "topic")
    assert not is_sealed(office) and office.is_clean()


@pytest.mark.parametrize("init_options", [["--commits"]])
@pytest.mark.default_wait
def test_a_commit_gets_only_the_sessions_that_gained_a_turn_in_its_checkout(office, home):
    office.git("switch", "-c", "feature")
    feature = office.start("feature")
    office.git("push")  # a turn that is on the ref already still belongs in the next commit
    office.commit()
    assert len(office.segments()) == 1
    office.git("switch", "-c", "hotfix", "main")
    linked = office.at(office.home / "linked")
    office.git("worktree", "add", linked.root)
    linked.start("in another checkout")
    home.start("on another machine")
    home.git("push")
    office.git("fetch")
    office.commit("fix.txt")
    assert changed_files(office) == ["fix.txt"]
    office.sim.turn(feature, "more")
    office.commit()
    assert len(office.segments()) == 2  # the session is whole


@pytest.mark.parametrize("init_options", [["--commits"]])
@pytest.mark.default_wait
def test_plain_init_ends_sessions_in_commits_everywhere(office, home, session):
    assert home.json("status")["mode"] == "commits"
    office.tool("init")
    exchange(office, home)
    home.sim.turn(session, "more")
    home.commit("code.txt")
    assert changed_files(home) == ["code.txt"] and home.json("status")["mode"] == "default"


@pytest.mark.parametrize("init_options", [["--commits"]])
@pytest.mark.parametrize("removal", [["forget", "SESSION"], ["prune", "--older-than", "0h"]])
@pytest.mark.default_wait
@pytest.mark.sample(1)
def test_a_commit_after_a_removal_blocks_neither_reset_nor_rebase(office, home, session, removal):
    office.git("branch", "feature")
    office.tool(*(session if word == "SESSION" else word for word in removal), "-y")
    office.git("push")
    office.git("switch", "feature")
    office.sim.turn(session, "more")
    office.commit()
    office.git("reset", "--hard", "HEAD~")
    office.commit()
    office.git("pull", "--rebase", "origin", "main")
    assert office.is_clean()


@pytest.mark.parametrize("line", ["**/.agent_sync_backup/", "**/.agent_sync", "# git agentsync is what we use"])
def test_the_users_own_ignore_lines_stay(world, line):
    office = world.clone("office")
    office.commit(".gitignore", f"{line}\n")
    office.write(".git/info/exclude", f"{line}\n")
    for options in ([], ["--ref"]):
        office.tool("init", *options)
        assert line in office.git("show", "HEAD:.gitignore").out.splitlines()
    office.tool("uninstall")
    assert (office.root / ".gitignore").read_text() == (office.root / ".git/info/exclude").read_text() == f"{line}\n"
