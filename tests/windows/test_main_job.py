"""Sessions between Windows and Linux. The tests share their machines, and the last one uninstalls."""

import subprocess

import pytest

from tests.support.machines import exchange
from tests.windows.machine import PYTHON

pytestmark = pytest.mark.windows


def from_home(office, home, prompt="base"):
    session = home.start(prompt)
    home.git("push")
    office.git("pull")
    return session


def test_push_pull_and_fork(office, home):
    session = office.start("你好")
    office.commit()
    assert "sent 1 session" in office.git("push").err
    home.git("pull")
    assert session in home.listed()

    home.sim.turn(session, "at home")
    home.git("push")
    assert "imported 1 session" in office.git("pull").err
    assert office.prompts(session) == ["你好", "at home"]

    office.sim.turn(session, "left")
    home.sim.turn(session, "right")
    exchange(office, home)
    for machine in (office, home):
        assert sorted(machine.prompts(session)) == sorted(["你好", "at home", "left", "right"])
    assert office.is_clean()


def test_doctor_finds_a_healthy_clone(office):
    said = office.tool("doctor").said
    assert "hooks fire under a bare PATH" in said and "the filter encrypts" in said


def test_a_memory_name_that_windows_rejects_holds_back_only_itself(office, home):
    memory = home.sim.folder(home.root) / "memory"
    memory.mkdir(parents=True)
    for name in ("为何?.md", "Notes.md", "notes.md", "plain.md"):
        (memory / name).write_text(name, encoding="utf-8")
    home.git("push")
    said = office.git("pull").err + office.tool("status").said
    arrived = office.sim.folder(office.spell(office.root)) / "memory"
    assert sorted(path.name.lower() for path in arrived.iterdir()) == ["notes.md", "plain.md"]
    assert "为何?.md" in said and "this disk takes it for" in said
    for name in ("为何?.md", "notes.md"):
        (memory / name).unlink()
    exchange(home, office)
    office.tool("doctor")


def test_search_takes_its_text_literally(office):
    office.write("decoy.txt")
    session = office.start("look for *.txt and %OS%")
    for text in ("*.txt", "%OS%"):
        assert session in office.tool("search", text, "--json").out
    (office.root / "decoy.txt").unlink()


def test_an_import_waits_for_a_program_that_holds_the_transcript(office, home):
    session = from_home(office, home)
    home.sim.turn(session, "more")
    home.git("push")
    code = "import _winapi, sys; _winapi.CreateFile(sys.argv[1], 1 << 31, 1, 0, 3, 0, 0); print(flush=True); input()"
    with office.popen(PYTHON, "-c", code, office.sim.path(session), stdin=subprocess.PIPE) as holder:
        holder.stdout.readline()
        said = office.git("pull").err
        holder.communicate("\n")
    assert "another program" in said and "free space" not in said
    office.git("pull")
    assert office.prompts(session) == ["base", "more"]


def test_a_session_of_a_removed_worktree_is_sent(office, home):
    side = office.at(office.root.with_name("side"))
    office.git("worktree", "add", side.root)
    session = side.start()
    office.git("worktree", "remove", side.root)
    office.git("push")
    home.git("pull")
    assert session in home.listed()


def test_a_dry_run_sends_nothing(office):
    office.start()
    before = office.world.refs()
    office.git("push", "--dry-run")
    assert office.world.refs() == before


def test_a_reader_that_leaves_is_no_error(office):
    session = office.start()
    office.sim.turn(session, "long " * 100_000)
    code = "import subprocess, sys; p = subprocess.Popen(sys.argv[1:], stdout=-1); p.stdout.close(); p.wait()"
    assert office.run(PYTHON, "-c", code, "git", "agentsync", "show", session, "--json").err == ""


def test_the_users_own_hook_still_runs(office):
    office.write(".git/hooks/pre-commit", "#!/bin/sh\necho mine >&2\n", executable=True)
    office.tool("doctor", "--fix")
    assert "Installed by git agentsync" in (office.root / ".git/hooks/pre-commit").read_text("utf-8")
    assert office.commit().err == "mine\n"


def test_export_commits_ciphertext_and_uninstall_leaves_nothing(office, home):
    session = office.start("top secret")
    office.tool("export", session)
    office.git("commit", "-m", "export")
    office.git("push")
    assert office.segments() and office.is_clean()
    assert b"top secret" not in office.world.everything()
    assert any(b"top secret" in (office.root / path).read_bytes() for path in office.segments())

    office.tool("uninstall")
    assert not any(b"top secret" in path.read_bytes() for path in office.root.glob(".agent_sync/**/*.jsonl"))
    assert "agentsync" not in (office.root / ".git/config").read_text("utf-8")
    assert not any(b"agentsync" in hook.read_bytes() for hook in office.root.glob(".git/hooks/*"))
    assert not [*office.root.glob(".git/agentsync*"), *office.home.glob(".agent-sync/clones/*")]
    assert office.is_clean()
