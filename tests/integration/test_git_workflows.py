"""Git as people use it: sessions arrive, and neither a conflict nor a dirty tree comes from them."""

import os
import shutil

import pytest

from git_agentsync.core import layout
from tests.support.machines import BARE_PATH, GIT_VERSION, Machine, exchange


@pytest.fixture
def init_options():
    """These tests put the most strain on git where commits carry segment files."""
    return ["--commits"]


@pytest.mark.parametrize("pull", [[], ["--rebase"], ["origin", "main"], ["--rebase", "origin", "main"]])
@pytest.mark.sample(2)
def test_pulling_into_a_diverged_branch(office, home, session, pull):
    for machine in (office, home):
        machine.sim.turn(session, machine.home.name)
        machine.commit()
    office.sim.turn(session, "after the commit")
    office.git("push")
    assert home.git("pull", "--no-edit", "--no-rebase", *pull).err.count("agentsync: imported") == 1
    assert sorted(home.prompts(session)) == ["after the commit", "base", "home", "office"]
    assert home.is_clean()
    home.git("push")


@pytest.mark.default_wait
def test_a_pull_that_names_the_branch_fetches_the_ref_when_up_to_date(office, home, session):
    office.sim.turn(session, "evening")
    office.git("push")
    home.git("pull", "origin", "main")
    assert home.prompts(session) == ["base", "evening"]


@pytest.mark.default_wait
def test_a_conflict_in_the_code(office, home, session):
    for machine in (office, home):
        machine.sim.turn(session, machine.home.name)
        machine.commit("README")
    office.git("push")
    home.git("pull", "--no-rebase", status=1)
    assert home.git("diff", "--name-only", "--diff-filter=U").out == "README\n"
    home.commit("README")
    assert sorted(home.prompts(session)) == ["base", "home", "office"]
    assert home.is_clean()


def test_only_ordinary_commits_with_changes_carry_sessions(office):
    session = office.start()
    office.write("README")
    office.git("commit", "-m", "partial", "README")
    office.git("commit", "-m", "nothing", status=1)
    office.git("commit", "--amend", "-m", "reworded")
    assert office.segments() == [] and office.is_clean()
    office.write("README")
    office.git("commit", "-am", "all")
    office.sim.turn(session, "second")
    office.commit("README", None, "--amend")
    assert len(office.segments()) == 2 and office.is_clean()
    assert all(b"agentsync-segment" in (office.root / path).read_bytes() for path in office.segments())


@pytest.mark.parametrize(
    "afterwards", [["restore", "--staged", "--worktree", "README"], ["commit", "-m", "x", "README"], ["stash"]]
)
def test_an_aborted_commit_leaves_nothing_behind(office, afterwards):
    session = office.start()
    office.git("add", office.write("README"))
    office.git("commit", status=1)
    office.git(*afterwards)
    assert office.is_clean()
    office.sim.turn(session, "more")
    office.commit()
    assert len(office.segments()) == 2 and office.is_clean()


def test_an_aborted_commit_of_all_changes(office):
    office.start()
    office.write("README")
    office.git("commit", "-a", status=1)
    assert office.git("status", "--porcelain").out == " M README\n"


@pytest.mark.default_wait
def test_rewriting_and_moving_about_loses_and_leaks_nothing(world, office, home, session):
    def work(prompt):
        office.sim.turn(session, prompt)
        office.commit()

    steps = [
        ["reset", "--hard", "HEAD~"],
        ["reset", "HEAD~"],
        ["revert", "--no-edit", "HEAD"],
        ["rebase", "--force-rebase", "HEAD~2"],
        ["checkout", "--detach", "HEAD~"],
    ]
    for step in steps:
        work(f"before {' '.join(step)}")
        office.git(*step)
        office.git("add", "-A")
        office.git("stash", "-u")
        assert office.is_clean()
    work("detached")
    picked = office.head()
    office.git("switch", "main")
    office.git("cherry-pick", picked)
    office.git("switch", "-c", "topic")
    work("squashed")
    office.git("switch", "main")
    office.git("merge", "--squash", "topic")
    office.git("commit", "-m", "squash")
    office.git("tag", "-am", "v1", "v1")
    office.git("push", "--force", "--all")
    office.git("push", "--tags")
    home.git("fetch")
    home.git("reset", "--hard", "origin/main")
    assert home.prompts(session) == office.prompts(session) and len(home.prompts(session)) == 8
    assert office.is_clean() and home.is_clean() and b"before" not in world.everything()


def test_bisecting_never_goes_back_in_time(office, session):
    first = office.head()
    for number in range(3):
        office.sim.turn(session, f"turn {number}")
        office.commit()
    before = office.sim.snapshot()
    office.git("bisect", "start", "HEAD", first)
    office.git("bisect", "bad")
    assert office.sim.snapshot() == before and office.is_clean()
    office.git("bisect", "reset")


def test_a_merge_made_on_the_server(world, office, home, session):
    for machine in (office, home):
        machine.git("switch", "-c", machine.home.name)
        machine.sim.turn(session, machine.home.name)
        machine.commit()
        machine.git("push", "--no-verify")
    tree = world.on_remote("merge-tree", "--write-tree", "office", "home").decode().strip()
    identity = ["-c", "user.name=Forge", "-c", "user.email=forge@example.invalid"]
    merged = world.on_remote(*identity, "commit-tree", "-p", "office", "-p", "home", "-m", "merge", tree)
    world.on_remote("update-ref", "refs/heads/main", merged.decode().strip())
    home.git("switch", "main")
    home.git("pull")
    assert sorted(home.prompts(session)) == ["base", "home", "office"] and home.is_clean()


@pytest.mark.default_wait
def test_a_branch_from_before_init_and_one_never_merged(world, office, home):
    session = office.start("on a side branch")
    office.commit()
    office.git("reset", "HEAD~")
    office.git("switch", "-c", "old", "HEAD~")
    office.git("add", "-A")
    office.commit()
    assert office.segments() == []
    office.git("push")
    office.git("push", "origin", ":old")
    home.git("pull")
    assert home.prompts(session) == ["on a side branch"] and b"side branch" not in world.everything()


@pytest.mark.default_wait
def test_the_ref_goes_to_no_other_remote(world, office):
    other = world.bare("other.git")
    office.start()
    office.git("remote", "add", "other", other)
    office.git("push", "other", "main")
    office.git("push", other, "main:again")
    assert sorted(world.refs(other)) == ["refs/heads/again", "refs/heads/main"]


@pytest.mark.default_wait
def test_a_mirror_push(world, office, session):
    office.sim.turn(session, "more")
    office.commit()
    office.git("push", "--mirror")
    assert world.join("laptop").prompts(session) == ["base", "more"]


@pytest.mark.default_wait
def test_linked_worktrees(office, home, session):
    linked = office.at(office.home / "linked")
    office.git("worktree", "add", linked.root)
    own = linked.start("in the worktree")
    linked.commit()
    linked.git("push")
    home.git("pull")
    home.sim.turn(own, "at home")
    home.sim.turn(session, "at home")
    home.git("push")
    linked.git("pull")
    assert (office.listed(), linked.listed()) == ([session], [own])
    assert office.prompts(own) == ["in the worktree", "at home"] and office.prompts(session) == ["base", "at home"]
    assert linked.is_clean() and b"in the worktree" in b"".join(
        (linked.root / p).read_bytes() for p in linked.segments()
    )
    office.tool("lock")
    assert all(layout.is_encrypted((linked.root / path).read_bytes()) for path in linked.segments())


@pytest.mark.default_wait
def test_a_submodule_is_a_project_of_its_own(world, office, session):
    outer = Machine(world.folder / "outer", "super")
    outer.git("init")
    outer.git("submodule", "add", world.remote, "library")
    inner = outer.at(outer.root / "library")
    inner.tool("unlock")
    outer.start("about the superproject")
    inner.sim.turn(session, "in the submodule")
    inner.commit()
    exchange(inner, office)
    assert office.listed() == [session] and office.prompts(session) == ["base", "in the submodule"]
    assert inner.is_clean()


@pytest.mark.parametrize(
    "options",
    [
        ["--depth=1"],
        ["--filter=blob:none"],
        ["--sparse"],
        ["--sparse", "-c", "index.sparse=true"],
        ["-c", "core.splitIndex=true"],
        ["-c", "core.autocrlf=true"],
        pytest.param(["--ref-format=reftable"], marks=pytest.mark.skipif(GIT_VERSION < (2, 45), reason="no reftable")),
    ],
    ids=" ".join,
)
@pytest.mark.sample(2)
def test_kinds_of_clone(world, office, options):
    world.on_remote("config", "uploadpack.allowFilter", "true")
    session = office.start()
    office.commit()
    office.sim.turn(session, "on the ref")
    office.git("push")
    home = world.join("home", *options)
    home.sim.turn(session, "at home")
    home.commit()
    assert len(home.segments()) == 3 and home.is_clean()
    exchange(home, office)
    office.sim.turn(session, "back")
    office.commit()
    exchange(office, home)
    assert home.prompts(session) == ["base", "on the ref", "at home", "back"] and home.is_clean()
    assert {row["id"] for row in home.json("log")} == {session}


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_signed_commits(world):
    office = world.clone("office")
    key = office.home / "key"
    office.run(shutil.which("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key)
    for name, value in {"gpg.format": "ssh", "user.signingKey": key, "commit.gpgSign": "true"}.items():
        office.git("config", name, value)
    office.tool("init", "--commits")
    office.start()
    office.commit()
    assert all("gpgsig" in office.git("cat-file", "commit", revision).out for revision in ("HEAD", "HEAD~"))
    assert len(office.segments()) == 1


@pytest.mark.default_wait
def test_a_checkout_that_was_moved(office, home, session):
    quiet = office.start()
    office.git("push")
    office.sim.turn(quiet, "unsent")
    moved = office.at(office.root.rename(office.home / "moved"))
    home.sim.turn(session, "at home")
    home.commit()
    home.git("push")
    moved.git("pull")
    assert sorted(moved.listed()) == sorted([session, quiet]) and moved.is_clean()
    assert (moved.prompts(session), moved.prompts(quiet)) == (["base", "at home"], ["base", "unsent"])


@pytest.mark.parametrize("how", ["copied", "touched", "edited"])
@pytest.mark.sample(1)
def test_files_that_git_did_not_write_stay_clean_and_can_be_left(office, session, how):
    (path,) = office.segments()
    if how == "copied":
        office = office.at(shutil.copytree(office.root, office.home / "copy", copy_function=shutil.copy))
    for file in (office.root / path, office.root / "README"):
        os.utime(file, (1e9, 1e9))
    if how == "edited":
        office.write(path, "a stray edit\n")
    assert office.is_clean()
    office.git("checkout", "--detach", "HEAD~")
    office.git("switch", "main")
    assert office.is_clean() and b"agentsync-segment" in (office.root / path).read_bytes()


def test_status_cures_segments_that_alone_were_touched(office, session):
    os.utime(office.root / office.segments()[0], (1e9, 1e9))
    office.tool("status")
    office.git("checkout", "--detach", "HEAD~")
    assert office.is_clean()


def test_marking_segments_hides_no_edit_of_the_users(office, home, session):
    """An edit of the same size, in the same second as the index, shows only if git still doubts the file."""
    home.git("config", "core.trustctime", "false")
    home.git("update-index", "--no-assume-unchanged", *home.segments(), env={"AGENTSYNC_INSIDE": "1"})
    readme, index = home.root / "README", home.root / ".git/index"
    written = readme.stat().st_mtime_ns
    with readme.open("r+b") as file:
        file.write(b"!")
    for path in (readme, index):
        os.utime(path, ns=(written, written))
    home.tool("status")
    assert home.git("ls-files", "-v", layout.SESSIONS).out.startswith("h ")
    assert home.git("status", "--porcelain").out == " M README\n"


@pytest.mark.default_wait
def test_an_empty_repository_with_the_users_own_changes(world):
    office = world.clone("office")
    office.git("add", office.write("staged.txt"))
    office.write(".gitignore", "*.log")
    home = world.clone("home")
    office.tool("init", "--commits")
    assert office.git("status", "--porcelain").out == " M .gitignore\nA  staged.txt\n"
    assert "*.log" not in office.git("show").out and (office.root / ".gitignore").read_text().startswith("*.log\n")
    session = office.start()
    office.git("push")
    home.git("pull")
    home.tool("unlock")
    assert home.listed() == [session]


def test_a_colleague_without_the_tool(world, office, session):
    colleague = world.clone("colleague", email="colleague@example.invalid")
    colleague.env["PATH"] = BARE_PATH
    office.sim.turn(session, "more")
    office.commit()
    office.git("push")
    colleague.commit()
    colleague.git("pull", "--rebase")
    colleague.git("push")
    assert colleague.is_clean() and "agentsync:" not in office.git("pull").err and office.is_clean()


def test_a_locked_clone_works_as_before(office, home, session):
    home.tool("lock")
    office.sim.turn(session, "more")
    office.commit()
    office.git("push")
    assert "agentsync:" not in home.git("pull").said + home.commit().said + home.git("push").said
    assert home.is_clean() and home.prompts(session) == ["base"]
    home.tool("unlock")
    assert home.is_clean() and home.prompts(session) == ["base", "more"]


@pytest.mark.skipif(os.name == "nt", reason="symlinks and the executable bit")
def test_init_keeps_links_and_modes(world):
    office = world.clone("office")
    office.write(".gitignore", ".env\n", executable=True)
    (office.root / ".dockerignore").symlink_to(".gitignore")
    office.git("add", "-A")
    office.commit()
    office.tool("init", "--commits")
    assert office.is_clean() and "mode" not in office.git("show", "--", ".gitignore", ".dockerignore").out
    assert (office.root / ".dockerignore").read_text().startswith(".env\n")
    office.start()
    office.commit()
    assert len(office.segments()) == 1 and office.is_clean()


def test_the_users_own_file_among_the_segments(office, session):
    office.commit(".agent_sync/sessions/README.md", "first\n")
    edited = office.write(".agent_sync/sessions/README.md", "an hour of edits\n")
    office.sim.turn(session, "more")
    office.commit()
    assert edited.read_text() == "an hour of edits\n" and not office.is_clean()


def test_a_file_that_is_only_intended_is_no_change_to_ride_on(office):
    office.start()
    office.git("add", "-N", office.write("new.py"))
    office.git("commit", "-m", "nothing", status=1)
