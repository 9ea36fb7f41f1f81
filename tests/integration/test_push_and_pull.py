"""The main job, with nothing but git push and git pull: in each mode, and to a separate repository."""

import os
import shutil
import time

import pytest

from git_agentsync.adapters import ADAPTERS
from git_agentsync.core import layout
from tests.support.machines import exchange


@pytest.fixture(params=["default", "commits", "ref", "separate"])
def mode(request, world):
    """The options for `init` and for `unlock`."""
    remote = ["--remote", world.bare("sessions.git")] if request.param == "separate" else []
    return {"default": [], "commits": ["--commits"]}.get(request.param, ["--ref", *remote]), remote


@pytest.fixture
def machines(world, mode):
    return world.first(*mode[0]), world.join("home", unlock=mode[1])


@pytest.mark.sample(2)
def test_there_and_back_again(machines):
    office, home = machines
    session = office.start("before the commit")
    office.commit()
    office.sim.turn(session, "after the commit")
    head = office.head()
    assert office.git("push").err.count("agentsync") == 1
    assert home.git("pull").err.count("agentsync: imported 1 session") == 1
    assert home.listed() == [session]
    assert home.prompts(session) == ["before the commit", "after the commit"]

    home.sim.turn(session, "at home")
    home.git("push")
    assert "Already up to date" in office.git("pull").out
    assert office.prompts(session) == ["before the commit", "after the commit", "at home"]
    assert office.head() == home.head() == head
    assert office.is_clean() and home.is_clean()


@pytest.mark.sample(1)
@pytest.mark.default_wait
def test_a_fork_among_three_machines(world, mode, machines):
    everyone = [*machines, world.join("laptop", unlock=mode[1])]
    session = everyone[0].start()
    exchange(*everyone)
    said = ["base"]
    for number in range(2):
        for machine in everyone:
            said.append(f"{machine.home.name} {number}")
            machine.sim.turn(session, said[-1])
        exchange(*everyone)
    assert [sorted(machine.prompts(session)) for machine in everyone] == [sorted(said)] * 3


@pytest.mark.sample(2)
def test_nothing_echoes_and_idle_hooks_are_silent(world, machines):
    office, home = machines
    office.start()
    office.commit()
    office.git("push")
    home.git("pull")
    remotes = list(world.folder.glob("*.git"))
    before, store = [world.refs(remote) for remote in remotes], home.sim.snapshot()
    for _ in range(2):
        assert "agentsync:" not in home.git("push").said + home.git("pull").said
        home.lose_caches()
    home.tool("import", "--all")
    assert [world.refs(remote) for remote in remotes] == before
    assert home.sim.snapshot() == store


def test_the_remote_holds_nothing_readable(world, machines):
    office, _ = machines
    session = office.start("a secret prompt")
    office.sim.rename(session, "a secret title")
    office.commit()
    office.tool("export", session, "--alias", "a-secret-alias", "--push")
    stored = b"".join(world.everything(remote) for remote in world.folder.glob("*.git"))
    assert layout.BLOB_MAGIC in stored
    for secret in ("secret", session, session[:8], "office", "项目", "claude"):
        assert secret.encode() not in stored


@pytest.mark.parametrize("flag", ["--dry-run", "-n", "-vn"])
@pytest.mark.default_wait
def test_a_dry_run_sends_nothing(world, office, flag):
    office.start()
    before = world.everything()
    office.git("push", flag)
    assert world.everything() == before


@pytest.mark.default_wait
def test_a_turn_grows_the_remote_by_less_than_its_size(world, office):
    session = office.start()
    for number in range(5):
        office.sim.turn(session, f"turn {number}", output=os.urandom(500_000).hex())
    office.commit()
    office.git("push")
    before, length = world.size(), office.sim.path(session).stat().st_size
    office.sim.turn(session, "one more", output=os.urandom(10_000).hex())
    office.commit()
    office.git("push")
    assert 0 < world.size() - before < office.sim.path(session).stat().st_size - length


@pytest.mark.parametrize("agent", sorted(ADAPTERS))
@pytest.mark.sample(2)
def test_every_agent_moves_and_forks_through_git(world, agent):
    office = world.first(agent=agent)
    home = world.join("home", agent=agent)
    session = office.start()
    exchange(office, home)
    office.sim.turn(session, "office")
    home.sim.turn(session, "home")
    exchange(office, home)
    for machine in (office, home):
        assert machine.listed() == [session]
        assert sorted(machine.prompts(session)) == ["base", "home", "office"]
        assert "agentsync: sent" not in machine.git("push").err


@pytest.mark.default_wait
def test_commits_alone_carry_whole_sessions(world, office, home):
    session = office.start()
    office.git("push")
    home.git("pull")
    home.sim.turn(session, "at home")
    home.tool("export", session)
    home.commit()
    home.git("push")
    world.on_remote("update-ref", "-d", layout.VAULT_REF)
    assert world.join("laptop").prompts(session) == ["base", "at home"]


@pytest.mark.default_wait
def test_exporting_and_committing_by_hand_gives_the_same(world):
    office = world.clone("office")
    office.commit()
    shutil.copy(os.path.join(os.path.dirname(__file__), "../../.gitattributes.example"), office.root / ".gitattributes")
    office.tool("init", "--no-commit")
    session = office.start("by hand")
    office.tool("export")
    (path,) = (office.root / layout.SESSIONS).rglob("*.jsonl")
    assert b"by hand" in path.read_bytes()
    office.git("add", ".agent_sync")
    office.git("commit", "-m", "sessions")
    office.git("push")
    assert office.is_clean() and b"by hand" not in world.everything()
    assert "by hand" not in office.git("show").out
    assert world.join("home").prompts(session) == ["by hand"]


def test_which_sessions_go(world):
    office = world.clone("office")
    office.commit()
    old, recent = office.start("old"), office.start("recent")
    os.utime(office.sim.path(old), (time.time() - 8 * 86400,) * 2)
    office.git("init", "vendor")
    for elsewhere in (office.root / "vendor", office.root.with_name("app2")):
        office.sim.start(str(elsewhere), "another project")
    shutil.rmtree(office.root / "vendor/.git/hooks")
    assert "1 session from the last 7 days" in office.tool("init").out
    office.git("push")
    home = world.join("home")
    assert home.listed() == [recent]

    office.git("config", "agentsync.auto", "exported")
    office.start("not exported")
    office.sim.turn(recent, "more")
    office.tool("export", old[:8], "--push")
    home.git("pull")
    assert sorted(home.listed()) == sorted([old, recent])
    assert home.prompts(recent) == ["recent", "more"]

    office.git("config", "agentsync.auto", "off")
    office.sim.turn(recent, "unsent")
    home.sim.turn(old, "unimported")
    exchange(office, home)
    assert (home.prompts(recent), office.prompts(old)) == (["recent", "more"], ["old"])


@pytest.mark.default_wait
def test_a_session_in_a_folder_that_comes_with_the_same_pull(office, home):
    office.commit("src/web app/index.html")
    (office.root / "untracked").mkdir()
    there, nowhere = (office.sim.start(str(office.root / name), name) for name in ("src/web app", "untracked"))
    exchange(office, home)
    assert home.sim.listed(str(home.root / "src/web app")) == [there]
    assert home.listed() == [nowhere]


def test_an_open_session_waits_and_catches_up(office, home, session):
    note = home.home / ".claude/sessions/1.json"
    note.parent.mkdir()
    note.write_text(f'{{"pid": {os.getpid()}, "sessionId": "{session}"}}')
    office.sim.turn(session, "later")
    office.git("push")
    assert "is open in Claude Code" in home.git("pull").err
    assert "agentsync:" not in home.git("pull").err
    assert "is open" in home.tool("status").out
    assert home.prompts(session) == ["base"]
    note.unlink()
    home.git("pull")
    assert home.prompts(session) == ["base", "later"]
    assert home.json("status")["problems"] == []


def test_an_agent_that_is_installed_later_gets_its_sessions(office, home):
    shutil.rmtree(home.home / ".claude")
    sessions = [office.start(), office.start()]
    office.git("push")
    assert home.git("pull").err.count("agentsync: 2 sessions not imported") == 1
    home.sim.install()
    home.git("pull")
    assert sorted(home.listed()) == sorted(sessions)
    assert home.json("status")["problems"] == []


@pytest.mark.default_wait
def test_an_expired_copy_returns_only_with_news_or_on_request(office, home, session):
    home.sim.delete(session)
    exchange(home, office)
    assert (home.listed(), office.prompts(session)) == ([], ["base"])
    home.tool("import", session)
    home.sim.delete(session)
    office.sim.turn(session, "news")
    exchange(office, home)
    assert home.prompts(session) == ["base", "news"]


@pytest.mark.default_wait
def test_a_truncated_copy_shrinks_nobody_and_is_made_whole(office, home, session):
    length = home.sim.path(session).stat().st_size
    office.sim.turn(session, "second")
    exchange(office, home)
    os.truncate(home.sim.path(session), length + 40)
    exchange(home, office)
    assert office.prompts(session) == home.prompts(session) == ["base", "second"]


def test_two_clones_on_one_machine_neither_steal_nor_double(world, office, home, session):
    second = office.at(office.home / "second")
    office.git("clone", world.remote, second.root)
    assert "agentsync:" not in second.tool("unlock").err
    home.sim.turn(session, "at home")
    home.git("push")
    assert "belongs to another checkout" in second.git("pull").err
    office.git("pull")
    assert (office.listed(), second.listed()) == ([session], [])
    assert office.prompts(session) == ["base", "at home"]
    second.tool("import", session)
    assert (office.listed(), second.listed()) == ([], [session])


@pytest.mark.default_wait
def test_cloning_afresh_beside_the_same_store_doubles_nothing(world, office, session):
    office.sim.turn(session, "unsent")
    office.root.rename(office.root.with_name("old"))
    office.root.mkdir()
    office.git("clone", world.remote, ".")
    office.tool("unlock")
    office.git("push")
    assert len(office.segments(layout.VAULT_REF)) == 2
    assert world.join("laptop").prompts(session) == office.prompts(session) == ["base", "unsent"]


def test_project_memory_loses_no_line(office, home):
    notes = [machine.sim.folder(machine.root) / "memory/MEMORY.md" for machine in (office, home)]
    notes[0].parent.mkdir(parents=True)
    notes[0].write_bytes(b"# Notes\n- shared\n")
    exchange(office, home)
    for path, line in zip(notes, (b"- office\n", b"- home\n"), strict=True):
        path.write_bytes(path.read_bytes() + line)
    exchange(office, home)
    assert notes[0].read_bytes() == notes[1].read_bytes()
    assert sorted(notes[0].read_bytes().splitlines()) == [b"# Notes", b"- home", b"- office", b"- shared"]
    assert "agentsync:" not in office.git("push").err + home.git("push").err
    assert office.json("sessions") == []


def test_memory_files_that_cannot_be_written_stay_in_status_and_do_not_fail_doctor(office, home):
    there, here = (machine.sim.folder(machine.root) / "memory" for machine in (office, home))
    there.mkdir(parents=True)
    names = ["one.md", "two.md"]
    for name in names:
        (here / name).mkdir(parents=True)
        (there / name).write_text(name)
        office.git("push")
        assert f"{name} is in the way" in home.git("pull").err
        home.tool("doctor")
    (there / "plain.md").write_text("plain")
    exchange(office, home)
    (here / "three.md").mkdir()
    (there / "three.md").write_text("three.md")
    exchange(office, home)
    status, names = home.json("status"), [*names, "three.md"]
    assert all(name in status["left_out"][0]["cause"] for name in names)
    assert not status["problems"] and not status["incoming"]
    assert "one.md" in home.tool("status").out

    for name in names:
        (here / name).rmdir()
    home.tool("import", "memory")
    assert [(here / name).read_text() for name in names] == names
    assert "Nothing is waiting" in home.tool("status").out


@pytest.mark.default_wait
def test_a_rebasing_pull_of_a_named_branch_imports_when_there_is_nothing_to_rebase(office, home, session):
    home.commit()
    office.sim.turn(session, "second")
    office.git("push")
    home.git("pull", "--rebase", "origin", "main")
    assert home.prompts(session) == ["base", "second"]
