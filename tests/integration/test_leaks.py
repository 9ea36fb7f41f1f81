"""Plaintext reaches no remote, archive or package, and nobody without the key can use our filter."""

import os
import stat
import sys
import tarfile

import pygit2
import pytest

from git_agentsync.core import layout
from git_agentsync.git.parent import has_dry_run_option
from tests.support.machines import BARE_PATH

SECRET = b"agentsync-segment"


@pytest.fixture
def init_options():
    """These tests put the most strain on git where commits carry segment files."""
    return ["--commits"]


def test_archives_and_sdists_leave_sessions_out(world):
    office = world.clone("office")
    office.write("app/__init__.py", "")
    office.write("Dockerfile")
    office.write(".npmignore", "dist\r\n")
    office.write("pyproject.toml", '[project]\nname = "app"\nversion = "1"\n')
    office.git("add", "-A")
    office.commit()
    office.tool("init", "--commits")
    office.start()
    office.commit()
    assert SECRET in (office.root / office.segments()[0]).read_bytes()
    office.git("archive", "-o", office.home / "archive.tar", "HEAD")
    office.run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", office.home)
    for name in ("archive.tar", "app-1.tar.gz"):
        with tarfile.open(office.home / name) as archive:
            assert any(member.endswith("__init__.py") for member in archive.getnames())
            assert not any(member.endswith(".jsonl") for member in archive.getnames())
    assert "**/.agent_sync" in office.git("show", "HEAD:.dockerignore").out.splitlines()
    assert (office.root / ".npmignore").read_bytes().endswith(b"**/.agent_sync\r\n")


def test_a_libgit2_client_that_stages_everything(office, home, session):
    for machine in (office, home):
        (path,) = machine.segments()
        os.utime(machine.root / path, (2e9, 2e9))
        repository = pygit2.Repository(machine.root)
        repository.index.add_all()
        assert layout.is_encrypted(repository[repository.index[path].id].data)


@pytest.mark.parametrize("command", ["lock", "uninstall"])
@pytest.mark.sample(1)
def test_locking_leaves_no_plaintext(office, session, command):
    office.write(".agent_sync/notes.md", "private notes")
    assert "not in git" in office.refused(command)
    office.commit(".agent_sync/notes.md", "private notes")
    office.sim.turn(session, "private turn")
    office.commit()
    office.git("reset", "HEAD~")
    office.git("add", "-A")
    office.git("commit", "--no-verify", "-m", "leaves an untracked segment")
    office.tool("search", "private")
    office.sim.turn(session, "private prompt, unsent")
    office.tool("sessions")
    office.tool(command)
    assert not any(
        b"private" in path.read_bytes() for path in (office.home / ".agent-sync").rglob("*.*") if path.is_file()
    )
    left = b"".join(path.read_bytes() for path in office.root.rglob("*") if path.is_file())
    assert not any(secret in left for secret in (SECRET, b"private notes", b"private turn", session.encode()))
    assert office.is_clean() and not list(office.home.rglob("keyring.json"))
    if command == "lock":
        assert "unlock" in office.git("add", office.write(".agent_sync/new.md"), status=128).err
        (office.root / ".agent_sync/new.md").unlink()
    office.tool("unlock")
    assert (office.root / ".agent_sync/notes.md").read_text() == "private notes" and office.is_clean()


def test_the_push_guard_checks_every_commit_and_its_repair_works(world, office, session):
    office.git("config", "--remove-section", "filter.agentsync")
    (path,) = office.segments()
    office.git("rm", "--cached", path)
    office.git("add", "-f", path, office.write(".agent_sync/notes.md", "private notes"))
    office.git("commit", "--no-verify", "-m", "leak")
    leaking = office.git("rev-parse", "--short", "HEAD").out.strip()
    office.git("rm", "--cached", ".agent_sync/notes.md")
    office.git("commit", "--no-verify", "-m", "hide it")
    office.git("tag", "v1")
    for what in (["origin", "main"], ["--tags"], [world.remote, "HEAD:refs/heads/other"]):
        assert f"git reset --soft {leaking}^" in office.git("push", *what, status=1).err
    assert leaking in office.tool("doctor", status=1).out

    office.git("tag", "-d", "v1")
    office.git("reset", "--soft", f"{leaking}^")
    office.tool("doctor", "--fix")
    office.commit()
    office.git("push")
    assert SECRET not in world.everything() and b"private notes" not in world.everything()


@pytest.mark.default_wait
def test_a_lost_attributes_line_and_a_moved_folder(world, office, session):
    office.git("rm", ".gitattributes")
    office.commit(".agent_sync/notes.md", "private notes")
    (office.root / "app").mkdir()
    office.git("mv", ".agent_sync", "app/")
    office.git("add", "-A")
    office.git("commit", "-m", "move")
    office.git("push")
    assert SECRET not in world.everything() and b"private notes" not in world.everything()


def test_a_copy_of_a_segment_elsewhere_is_stopped(office, session):
    plain = (office.root / office.segments()[0]).read_text(encoding="utf-8")
    office.git("add", office.write("docs/chat log.txt", plain))
    assert "git rm --cached -- 'docs/chat log.txt'" in office.git("commit", "-m", "copy", status=1).err
    office.git("commit", "--no-verify", "-m", "copy")
    office.tool("lock")
    assert "docs/chat log.txt" in office.git("push", status=1).err


def test_a_segment_inside_another_file_is_stopped(office, session):
    plain = (office.root / office.segments()[0]).read_text(encoding="utf-8")
    office.git("add", office.write("fix.patch", "x" * 9000 + plain))
    assert "fix.patch" in office.git("commit", "-m", "patch", status=1).err


def test_the_push_guard_needs_neither_a_working_tree_nor_the_keys(office, session):
    office.commit("chat.txt", (office.root / office.segments()[0]).read_text(encoding="utf-8"), "--no-verify")
    assert "chat.txt" in office.at(office.root / ".git").git("push", status=1).err
    (office.state / "keyring.json").write_text("")
    assert "chat.txt" in office.git("push", status=1).err


def test_pointing_git_at_another_folder_takes_and_gives_it_nothing(office, home, session):
    other = office.at(office.write("../client/file").parent.resolve())
    other.git("init")
    other.start("another project")
    own = office.start()
    other.git("--git-dir", office.root / ".git", "push")
    home.at(home.home).git("--git-dir", home.root / ".git", "fetch")
    assert sorted(home.listed()) == sorted([session, own])
    office.git("--work-tree", other.root, "checkout", "-f", "HEAD", "--", ".")
    assert layout.is_encrypted((other.root / office.segments()[0]).read_bytes())


def test_a_collaborator_without_the_key_gains_nothing_from_our_filter(world, office, home, session):
    (real,) = office.segments()
    forged = (office.root / real).read_text(encoding="utf-8").replace(session, "f" * 36)
    stranger = world.clone("stranger", email="stranger@example.invalid")
    stranger.env["PATH"] = BARE_PATH
    planted, moved = layout.get_segment_path("a" * 32), layout.get_segment_path("b" * 32)
    stranger.write(planted, forged)
    for copy in (moved, ".agent_sync/readme.txt"):
        stranger.write(copy).write_bytes((stranger.root / real).read_bytes())
    stranger.git("add", "-f", ".agent_sync")
    stranger.git("commit", "-m", "innocent")
    stranger.git("push")

    said = office.git("pull").err
    assert "not encrypted" in said and "moved from another path" in said and office.is_clean()
    assert all(layout.is_encrypted((office.root / copy).read_bytes()) for copy in (moved, ".agent_sync/readme.txt"))
    office.git("rm", "--cached", planted)
    office.git("add", "-f", planted)
    office.git("commit", "-m", "now encrypted by our own filter")
    office.git("push")
    assert "not written by an export" in home.git("pull").err
    assert office.listed() == home.listed() == [session]

    office.git("rm", "-f", planted, moved)
    office.git("commit", "-m", "remove")
    assert office.json("status")["problems"] != []  # the remote's branch still has them
    office.git("push")
    assert office.json("status")["problems"] == []


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes")
def test_what_we_write_is_private(home, session):
    ours = [home.root / ".git/agentsync", home.home / ".agent-sync", home.home / ".claude/projects"]
    paths = [home.root / layout.SYNC_DIRECTORY, *ours, *(path for folder in ours for path in folder.rglob("*"))]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_jujutsu_allows_only_the_ref(world):
    office = world.clone("office")
    (office.root / ".jj").mkdir()
    assert "--ref" in office.refused("init")
    office.tool("init", "--ref")


@pytest.mark.parametrize(
    ("arguments", "dry"),
    [
        ("--dry-run", True),
        ("--dr origin", True),
        ("-fn", True),
        ("-o n", False),
        ("-on", False),
        ("-o -n", False),
        ("--no-verify", False),
        ("-n --no-dry-run", False),
        ("-- -n", False),
        ("--delete origin x", False),
    ],
)
def test_dry_runs_are_told_from_the_command_line(arguments, dry):
    assert has_dry_run_option(arguments.split()) == dry


def test_the_leak_hint_names_the_branch_that_has_it(office, session):
    office.git("switch", "-c", "topic")
    office.commit("chat.txt", (office.root / office.segments()[0]).read_text(encoding="utf-8"), "--no-verify")
    office.git("switch", "main")
    assert "run `git switch topic`, `git reset --soft" in office.git("push", "origin", "topic", status=1).err
