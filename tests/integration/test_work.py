"""Unpushed commits and uncommitted changes, sent by `sync --work` and recreated by `resume --work`."""

import os
import sys

import pytest

from git_agentsync.errors import Damaged
from git_agentsync.git.repository import Repository
from git_agentsync.work import names

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, modes or names that Windows lacks")
# Sends whatever snapshot a statement makes of the true one, as a faulty release might.
FORGE = """
import sys
from git_agentsync.cli.main import main
from git_agentsync.work import sending
def capture(checkout, last, true=sending.capture):
    snapshot = true(checkout, last)
    exec(statement)
    return snapshot
statement, sys.argv[1:], sending.capture = sys.argv[1], ["sync", "--work"], capture
main()
"""


def files(machine):
    found = {}
    for path in machine.root.rglob("*"):
        name = path.relative_to(machine.root).as_posix()
        if name.split("/")[0] not in (".git", ".agent_sync") and (path.is_symlink() or path.is_file()):
            found[name] = os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode & 0o100)
    return found


def state(machine):
    asked = [("branch", "--show-current"), ("rev-parse", "HEAD"), ("ls-files", "--stage"), ("status", "-s", "-uall")]
    return [machine.git("--no-optional-locks", *each).out for each in asked], files(machine)


def work_refs(world, remote=None):
    return [ref for ref in world.refs(remote) if "work" in ref]


def send(machine):
    return machine.tool("sync", "--work")


def take(machine, *options):
    return machine.tool("resume", "--work", "--print", *options)


def refuses(machine):
    """Return why the work is refused, having checked that nothing was changed."""
    before = state(machine)
    said = machine.refused("resume", "--work", "--print")
    assert state(machine) == before and not list((machine.root / ".git").glob("*index?*"))
    return said


@pytest.fixture
def pair(office, home):
    """Two machines at the same commit, and a session at the office."""
    for name in ("changed", "deleted", "renamed", "both", "folder/inner", "becomes-folder"):
        office.write(name, f"{name}\n")
    with (office.root / ".gitignore").open("a") as rules:
        rules.write("*.env\n")
    office.git("add", ".")
    office.commit()
    office.git("push")
    home.git("pull")
    office.start()
    return office, home


@pytest.mark.parametrize("init_options", [[], ["--commits"]])
@pytest.mark.sample(1)
def test_every_kind_of_change_arrives_and_nothing_is_readable(world, pair):
    office, home = pair
    office.commit("pushed-but-not-fetched")
    office.git("push")
    office.git("switch", "-c", "secret-branch")
    office.git("add", office.write("secret-name", "secret content\n"))
    office.git("commit", "-m", "secret message")
    office.write("changed"), office.write("新 folder/-untracked*" if os.name == "posix" else "新 folder/-untracked")
    office.git("mv", "renamed", "secret-rename")
    office.git("add", office.write("both", "staged\n"))
    office.write("both", "unstaged\n")
    office.git("add", office.write("staged-then-deleted"))
    for name in ("deleted", "folder/inner", "becomes-folder", "staged-then-deleted"):
        (office.root / name).unlink()
    (office.root / "folder").rmdir()
    office.write("folder"), office.write("becomes-folder/inner")
    (office.root / "binary").write_bytes(bytes(range(256)) + b"\r\n")
    if os.name == "posix":
        office.write("script", executable=True)
        (office.root / "README").chmod(0o755)
        (office.root / "link").symlink_to("../outside")
    before, index = state(office), (office.root / ".git/index").read_bytes()
    refs = office.git("for-each-ref", "refs/heads", "refs/remotes", "refs/stash").out
    ignored = office.write("secret.env")

    assert "1 unpushed commit and" in send(office).out
    ignored.unlink()
    assert (office.root / ".git/index").read_bytes() == index and state(office) == before
    assert office.git("for-each-ref", "refs/heads", "refs/remotes", "refs/stash").out == refs
    there = world.everything() + " ".join(world.refs()).encode()
    oids = office.git("rev-parse", "HEAD", "HEAD:secret-name", ":both").out.split()
    assert not any(each in there for oid in oids for each in (oid.encode(), bytes.fromhex(oid)))
    assert b"secret" not in there

    take(home)
    assert state(home) == before
    home.git("fsck", "--strict")


def test_work_is_neither_sent_nor_applied_unasked(world, pair):
    office, home = pair
    office.write("new")
    office.tool("sync"), office.git("push")
    assert not work_refs(world)
    assert "no other checkout has sent work" in take(home).err
    send(office)
    home.git("pull"), home.tool("sync")
    assert "had 1 uncommitted file" in home.tool("resume", "--print").err
    assert home.is_clean() and "work" not in home.git("for-each-ref").out


def test_only_changes_are_sent_and_one_snapshot_is_kept(world, pair):
    office, _ = pair
    (office.root / "large").write_bytes(os.urandom(1 << 20))
    send(office)
    refs = world.refs()
    assert "Everything is in sync" in send(office).out and world.refs() == refs
    world.on_remote("config", "receive.maxInputSize", "20k")
    for _ in range(2):
        office.write("small")
        send(office)
    (ref,) = work_refs(world)
    assert world.on_remote("rev-list", "--count", ref) == b"2\n"  # the other commit holds the large file
    assert len(world.on_remote("ls-tree", "-r", ref).splitlines()) == 3
    (office.root / "large").unlink()
    send(office)
    assert world.on_remote("rev-list", "--count", ref) == b"1\n"


def test_a_large_file_crosses_once_in_all(world, pair):
    def download(machine):
        (pack := machine.home / "pack").unlink(missing_ok=True)
        machine.tool("resume", "--work", "--print", env={"GIT_TRACE_PACKFILE": str(pack)})
        return pack.stat().st_size

    office, home = pair
    (office.root / "large").write_bytes(os.urandom(1 << 20))
    send(office)
    assert download(home) > 1 << 20
    world.on_remote("config", "receive.maxInputSize", "20k")
    for sender, taker in [(office, home), (home, office)]:
        sender.write("small")
        send(sender)
        assert download(taker) < 20_000 and state(home) == state(office)


def test_a_partial_clone_gets_sessions_and_work_in_one_connection(world, pair):
    office, _ = pair
    world.on_remote("config", "uploadpack.allowFilter", "true")
    laptop = world.join("laptop", "--filter=blob:none")
    office.write("new"), office.write("other")
    send(office)
    laptop.git("config", "remote.origin.uploadpack", f"echo >>'{laptop.home}/connections'; git upload-pack")
    take(laptop)
    assert files(laptop) == files(office) and (laptop.home / "connections").read_text() == "\n"


def test_what_is_over_the_limit_is_named_and_outlives_the_way_back(pair):
    office, home = pair
    office.git("config", "agentsync.workLimit", "10k")
    office.write("small"), office.write("large", "x" * 20_000), office.write("changed", "y" * 20_000)
    office.git("add", office.write("staged", "z" * 20_000))
    office.git("init", "nested")
    for said in (send(office).err, take(home).err):
        assert all(f"{name} (over the limit)" in said for name in ("large", "changed", "staged")) and "nested (" in said
    assert home.git("status", "-s").out == "?? small\n"
    status = office.git("status", "-s").out
    home.write("small", "continued\n")
    send(home), take(office)
    assert office.git("status", "-s").out == status and files(office)["small"][0] == b"continued\n"
    assert len(files(office)["changed"][0]) == 20_000


def test_commits_over_the_limit_must_be_pushed(pair):
    office, home = pair
    office.git("config", "agentsync.workLimit", "10k")
    office.commit("large", "x" * 20_000)
    office.write("small")
    assert "1 unpushed commit (over the limit)" in send(office).err
    assert "push main" in refuses(home)
    office.git("push")
    take(home)
    assert state(home) == state(office)


@pytest.mark.parametrize("then", ["edit", "amend", "push"])
@pytest.mark.sample(1)
def test_the_way_back_replaces_the_old_state_and_keeps_it(world, pair, then):
    office, home = pair
    office.commit()
    office.write("changed", "office\n"), office.write("abandoned")
    office.git("add", office.write("both"))
    send(office), take(home)
    (home.root / "abandoned").unlink()
    home.write("changed", "home\n"), home.write("added")
    take(home)
    if then != "edit":
        home.git("add", ".")
        home.git("commit", "-m", "done", *(["--amend"] if then == "amend" else []))
    if then == "push":
        home.git("push")
    send(home)
    assert len(work_refs(world)) == 1
    kept = take(office).err.partition("as commit ")[2][:12]
    assert state(office) == state(home) and office.git("show", f"{kept}:changed").out == "office\n"
    assert kept[:7] in office.git("reflog", "refs/agentsync/replaced").out
    assert kept[:7] not in office.git("log", "--all", "--oneline").out
    office.write("changed")
    send(office), take(home)
    assert state(home) == state(office) and len(work_refs(world)) == 1


@pytest.mark.parametrize("sent", [False, True])
def test_the_way_back_spares_what_the_office_did_meanwhile(pair, sent):
    office, home = pair
    office.write("changed")
    send(office), take(home)
    home.write("changed")
    send(home)
    office.write("changed")
    if sent:
        send(office)
    assert "changes of its own in changed" in refuses(office)


@pytest.mark.parametrize("how", [["stash", "-u"], ["commit", "-am", "not pushed"]])
def test_the_way_back_spares_work_that_home_has_left_for_another_branch(pair, how):
    office, home = pair
    office.git("switch", "-c", "feature"), office.write("changed")
    send(office), take(home)
    home.git(*how), home.git("switch", "main"), home.write("both")
    send(home)
    assert "changes of its own in changed" in refuses(office)


def test_the_way_back_follows_work_to_a_new_branch(pair):
    office, home = pair
    office.write("changed"), office.write("new")
    send(office), take(home)
    home.git("switch", "-c", "feature"), home.write("changed"), home.commit("new")
    send(home), take(office)
    assert state(office) == state(home)


def test_an_ignored_session_does_not_leave_in_an_unpushed_commit(world, pair):
    office, home = pair
    private = office.start("private")
    office.tool("export", private), office.commit(), office.tool("ignore", private)
    assert "holds the ignored" in office.tool("sync", "--work", status=1).err and not work_refs(world)
    office.git("switch", "--detach"), office.git("branch", "-f", "main", "HEAD^")
    assert "git reset --soft" in office.git("push", "origin", "HEAD:main", status=1).err
    office.git("switch", "-C", "main")
    office.tool("lock")
    assert "ignored" in office.git("push", status=1).err
    office.tool("unlock")
    office.git("reset", "--soft", "HEAD^"), office.tool("ignore", private), office.git("commit", "-m", "again")
    send(office), take(home)
    assert home.head() == office.head() and private not in home.listed()


def test_no_other_run_can_send_between_a_snapshot_and_its_push(pair):
    office, _ = pair
    office.write("changed")
    second = "import pytest; from git_agentsync.util.lock import LockTimeout, hold_lock\n"
    second += "with pytest.raises(LockTimeout), hold_lock(checkout.folder / 'sending.lock', 0): pass"
    assert "Sent the work" in office.run(sys.executable, "-c", FORGE, second).out


def test_a_file_that_became_ignored_is_not_deleted_on_the_way_back(pair):
    office, home = pair
    office.write("key"), office.write("notes")
    (home.root / ".git/info/exclude").write_text("notes\n")
    send(office)
    assert "ignored here: notes" in take(home).err
    office_files = files(office)
    home.write(".gitignore", "key\n")
    send(home), take(office)
    assert files(office) == office_files | {".gitignore": (b"key\n", 0)}


def test_local_changes_are_never_overwritten(pair):
    office, home = pair
    office.write("changed"), office.write("new"), office.write("deep/er/file")
    office.git("add", "-f", office.write("forced.env"))
    send(office)
    for name in ("changed", "both", "new", "forced.env", "forced.env/inner", "deep"):
        home.write(name)
        said = refuses(home)
        assert name in said and "--worktree" in said
        home.git("checkout", "."), home.git("clean", "-fdx")
    home.git("update-index", "--assume-unchanged", "changed")
    home.write("changed")
    assert "changed" in refuses(home)
    home.git("update-index", "--no-assume-unchanged", "changed"), home.git("checkout", ".")
    home.git("switch", "--detach"), home.commit()
    assert "on no branch" in refuses(home)
    home.git("switch", "main"), home.commit()
    assert "main has commits here" in refuses(home)
    home.git("reset", "--hard", "HEAD^")
    home.write("unrelated", "mine\n"), home.write("mine.env", "mine\n")
    take(home)
    office.write("new")
    send(office), take(home)
    assert files(home) == files(office) | dict.fromkeys(["unrelated", "mine.env"], (b"mine\n", 0))


def test_a_new_worktree_takes_the_work_and_the_session(pair):
    office, home = pair
    office.commit(), office.write("changed")
    send(office)
    home.git("pull"), home.write("changed")
    before, (session,) = state(home), home.listed()
    other = home.at(home.root.parent / "other")
    assert str(other.root) in take(home, "--worktree", "../other").out
    assert state(home) == before and other.listed() == [session] and home.listed() == []
    assert state(other) == (["main-2\n", *state(office)[0][1:]], files(office))


@pytest.mark.parametrize(("mine", "theirs", "new"), [("fix", "fix/login", "fix-login"), ("fix/login", "fix", "fix-2")])
@pytest.mark.sample(1)
def test_a_branch_that_git_cannot_make_is_refused_beforehand(pair, mine, theirs, new):
    office, home = pair
    office.git("switch", "-c", theirs), office.commit(), office.write("changed")
    send(office)
    for name in ("HEAD", f"refs/heads/{theirs}"):
        lock = home.write(f".git/{name}.lock", "")
        assert "cannot lock ref" in refuses(home)
        lock.unlink()
    home.git("branch", mine)
    assert f"{theirs} beside {mine}" in refuses(home)
    take(home, "--worktree", "../other")
    assert state(home.at(home.root.parent / "other")) == ([f"{new}\n", *state(office)[0][1:]], files(office))


def test_a_checkout_of_the_home_folder_neither_sends_nor_takes_work(world):
    office, dotfiles = world.first(), world.clone("home")
    office.start(), office.write(".agent-sync/config.json", "{}")
    send(office)
    (dotfiles.root / ".git").rename(dotfiles.home / ".git")
    dotfiles = dotfiles.at(dotfiles.home)
    dotfiles.git("checkout", "."), dotfiles.git("pull"), dotfiles.tool("unlock")
    assert "could overwrite keys" in dotfiles.refused("resume", "--work", "--print")
    assert not (dotfiles.home / ".agent-sync/config.json").exists()
    before, session = work_refs(world), dotfiles.start()
    assert "no work is sent from a checkout that contains" in dotfiles.tool("sync", "--work", status=1).err
    office.tool("sync")
    assert work_refs(world) == before and session in office.listed()


def test_an_agents_store_inside_the_checkout_stays(pair):
    office, home = pair
    office.write("store/auth.json"), office.write("store-notes")
    said = office.tool("sync", "--work", env={"CODEX_HOME": str(office.root / "store")}).err
    take(home)
    assert "store/auth.json (in an agent's store)" in said and home.git("status", "-s").out == "?? store-notes\n"


def test_work_that_the_remote_lost_is_sent_again_unless_it_was_continued(world, pair):
    office, home = pair
    office.write("new")
    send(office)
    (ref,) = work_refs(world)
    office.git("push", "origin", f":{ref}")
    assert "Sent the work" in send(office).out and work_refs(world) == [ref]
    take(home)
    assert "Sent the work" not in send(home).out
    home.write("new")
    send(home)
    assert "Sent the work" not in send(office).out and ref not in work_refs(world)


def test_nothing_is_said_to_be_replaced_when_work_only_adds(pair):
    office, home = pair
    office.git("switch", "-c", "side")
    for step in (office.commit, office.commit, lambda: office.write("one"), lambda: office.write("two")):
        step(), send(office)
        assert "replaces" not in take(home).err and state(home) == state(office)


def test_uninstall_removes_the_copies_of_the_work(world, pair):
    office, _ = pair
    office.write("new")
    send(office), office.tool("uninstall")
    assert work_refs(world) and not office.git("for-each-ref", "refs/agentsync-work").out


@posix
def test_nothing_is_written_through_a_link(pair):
    office, home = pair
    office.write("way.env/hooks/post-commit"), office.write(".gitignore", "")
    send(office)
    (home.root / "way.env").symlink_to(".git")
    assert "way.env" in refuses(home)


@pytest.mark.parametrize(
    "statement",
    [
        "snapshot.files['.git/hooks/post-index-change'] = snapshot.files['new']",
        "snapshot.index['../outside'] = snapshot.files['new']",
        "snapshot.branch = '../../config'",
    ],
)
@pytest.mark.sample(1)
def test_faulty_work_is_refused(pair, statement):
    office, home = pair
    office.write("new")
    office.run(sys.executable, "-c", FORGE, statement)
    assert "the work names" in refuses(home)


def test_every_way_out_of_the_working_tree_is_known(world):
    repo = Repository(world.clone("office").root)
    ways = [".git/x", ".GIT/x", "git~1/x", "a/.git", "..", "a/../../b", "/etc/x", ".git./x", ".git /x", "a\\..\\b"]
    for path in [*ways, ".git::$INDEX_ALLOCATION/x", ".g\u200cit/x", "", "a//b", ".agent_sync/keys/x", ".AGENT_sync/x"]:
        with pytest.raises(Damaged):
            names.require_inside(repo, [path])
    names.require_inside(repo, [".gitignore", ".github/x", "a..b", "...", "git/x", "a/.agent_synced"])


def test_names_that_a_system_rejects():
    bad = {"aux.c", "a/NUL", "a:b", "what?", "dot./x", "space ", "back\\slash", "\udcff"}
    paths = [*bad, "auxiliary.c", "a/b c.txt", "console"]
    assert [names.rejected(paths, each) for each in ("win32", "darwin", "linux")] == [bad, {"\udcff"}, set()]
    assert names.case_twins(["Readme", "README", "a", "A"], {"Readme", "a", "A"}) == {"Readme", "A"}


@posix
def test_a_round_trip_through_the_settings_of_windows(pair):
    office, home = pair
    for name, value in {"autocrlf": "true", "filemode": "false", "symlinks": "false", "ignorecase": "true"}.items():
        home.git("config", f"core.{name}", value)
    office.write("script", "one\n", executable=True), office.write("readme", "twin\n")
    (office.root / "link").symlink_to("script")
    send(office)
    assert "ignored here: readme" in take(home).err
    assert (files(home)["script"][0], files(home)["link"][0]) == (b"one\r\n", b"script")
    before = files(office)
    (home.root / "script").write_bytes(b"two\r\n")
    (home.root / "script").chmod(0o644)
    send(home), take(office)
    assert files(office) == before | {"script": (b"two\n", 0o100)}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has names that are not UTF-8")
def test_odd_names_and_a_conflict(pair):
    office, home = pair
    office.git("switch", "-c", "side"), office.commit("both")
    office.git("switch", "main"), office.commit("both")
    office.git("merge", "side", status=1)
    for name in ("\udcff", "new\nline", ":(top)x", '"quoted\t'):
        office.write(name)
    office.git("add", "-N", office.write("intended"))
    assert "the state of a merge" in send(office).err
    take(home)
    assert files(home) == files(office)


def test_changed_ciphertext_is_not_applied(world, pair):
    office, home = pair
    office.write("a"), office.write("b")
    send(office)
    (ref,) = work_refs(world)
    (_, _, oid, _), (*_, path) = (each.split() for each in world.on_remote("ls-tree", "-r", ref).splitlines()[:2])
    commit = b"commit %s\ncommitter a <a> 1 +0000\ndata 0\nfrom %s^0\nM 100644 %s %s\n"
    world.on_remote("fast-import", input=commit % (ref.encode(), ref.encode(), oid, path))
    assert "cannot be read" in refuses(home)


def test_a_retired_key_is_not_trusted_and_its_work_is_removed(world, pair):
    office, home = pair
    office.write("new")
    send(office)
    (old,) = work_refs(world)
    home.tool("sync")
    home.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": (new := "quartz 川 meadow lantern pickle")})
    home.tool("sync")
    assert "earlier passphrase" in take(home).err and home.is_clean()
    office.passphrase = new
    office.tool("unlock")
    send(office), take(home)
    assert state(home) == state(office) and len(work_refs(world)) == 1 and old not in work_refs(world)


def test_a_teammates_work_is_not_even_fetched(world, pair):
    office, home = pair
    mate = world.clone("mate", email="mate@example.invalid")
    mate.passphrase = "quartz 川 meadow lantern pickle"
    mate.tool("init", "--new-key")
    mate.start(), mate.write("theirs"), office.write("mine")
    send(mate), send(office), take(home)
    assert state(home) == state(office) and len(work_refs(world)) == 2
    assert len(home.git("for-each-ref", "refs/agentsync-work").out.splitlines()) == 1


def test_a_remote_that_takes_only_branches_and_no_rewrites(world):
    world.refuse('[ "${ref#refs/heads/}" = "$ref" ]')
    world.on_remote("config", "receive.denyNonFastForwards", "true")
    office = world.first()
    office.start(), office.write("first")
    send(office)
    home = world.join("home")
    (office.root / "first").rename(office.root / "second")
    assert "keeps the ciphertext" in send(office).err
    take(home)
    assert state(home) == state(office) and work_refs(world)[0].startswith("refs/heads/agentsync-work-")


def test_a_separate_repository_and_a_shallow_clone(world):
    shared = world.bare("sessions.git")
    office = world.first("--ref", "--remote", str(shared))
    home = world.join("home", "--depth=1", unlock=("--remote", str(shared)))
    office.git("switch", "-c", "feature"), office.commit(), office.git("push")
    office.commit(), office.start(), office.write("new")
    send(office), take(home)
    assert state(home) == state(office) and not work_refs(world) and len(work_refs(world, shared)) == 1
    home.write("new")
    send(home), take(office)
    assert state(home) == state(office)


def test_a_failure_shows_until_the_work_is_sent(world, pair):
    office, _ = pair
    office.write("new")
    world.refuse('[ "${ref#*work}" != "$ref" ]', "policy")
    assert "policy" in office.tool("sync", "--work", status=1).err
    assert "work is not sent" in office.tool("status", status=None).said
    world.refuse("false")
    send(office)
    assert "work is not sent" not in office.tool("status").said and work_refs(world)


def test_a_failure_and_what_is_too_large_leave_status_once_all_is_pushed(world, pair):
    office, _ = pair
    office.git("config", "agentsync.workLimit", "10k")
    office.commit("committed", "x" * 20_000), office.write("large", "y" * 20_000)
    send(office)
    assert "over the limit: the unpushed commits, large" in office.tool("status").out
    office.write("new")
    world.refuse('[ "${ref#*work}" != "$ref" ]', "policy")
    office.tool("sync", "--work", status=1)
    office.git("add", "."), office.commit()
    assert "work is not sent" in office.tool("status").out
    office.git("push")
    assert "Nothing is waiting" in office.tool("status").out


def test_before_the_first_commit(world):
    office = world.clone("office")
    office.tool("init")
    office.start(), office.write("untracked"), office.git("add", office.write("staged"))
    send(office)
    home = world.join("home")
    take(home)
    assert files(home) == files(office) and home.git("status", "-s").out == "A  staged\n?? untracked\n"


@posix
def test_the_work_is_found_when_the_agent_knows_the_checkout_by_a_link(office, home):
    (link := office.home / "link").symlink_to(office.root)
    office.at(link).start(), office.write("new")
    send(office), take(home)
    assert state(home) == state(office)


def test_each_worktree_has_its_own_work_until_it_is_removed(world, pair):
    office, home = pair
    office.git("worktree", "add", "-b", "side", "../side")
    side = office.at(office.root.parent / "side")
    session = side.start()
    side.write("in-side"), office.write("in-main")
    send(side), send(office), take(home, session)
    assert state(home) == state(side) and len(work_refs(world)) == 2
    office.git("worktree", "remove", "--force", "../side")
    office.write("in-main")
    send(office)
    assert len(work_refs(world)) == 1


@pytest.mark.parametrize("setting", ["split", "sparse"])
def test_a_special_index_on_both_sides(pair, setting):
    office, home = pair
    for machine in pair:
        sparse = ("sparse-checkout", "set", "--sparse-index", "other")
        machine.git(*sparse if setting == "sparse" else ("update-index", "--split-index"))
    office.write("changed"), office.git("add", office.write("other/new"))
    send(office), take(home)
    assert state(home) == state(office)


def test_work_outside_a_sparse_checkout_is_not_lost(pair):
    office, home = pair
    home.git("sparse-checkout", "set", "other")
    office.write("folder/inner"), office.write("folder/new"), office.write("changed")
    send(office)
    assert "not written" in take(home).err
    before = files(office)
    home.write("changed", "home\n")
    send(home), take(office)
    assert files(office) == before | {"changed": (b"home\n", 0)}


def test_a_submodule_stays_as_it_is(world, pair):
    office, home = pair
    office.git("submodule", "add", world.remote.as_uri(), "module")
    office.commit(), office.git("push")
    home.git("pull"), home.git("submodule", "update", "--init")
    office.write("module/README"), office.write("changed"), home.write("module/README", "mine\n")
    assert "module (another repository)" in send(office).err
    take(home)
    assert files(home)["changed"] == files(office)["changed"] and files(home)["module/README"][0] == b"mine\n"


@pytest.mark.parametrize("init_options", [["--commits"]])
def test_sessions_in_unpushed_commits_arrive_readable_and_staged_ones_stay(world, pair):
    office, home = pair
    office.commit(), office.write("new")
    home.start("staged here"), home.tool("export", "--all")
    staged = home.git("diff", "--cached", "--name-only").out
    send(office), take(home, office.listed()[0])
    assert home.head() == office.head() and home.git("diff", "--cached", "--name-only").out == staged != ""
    assert b"base" in (home.root / home.segments()[0]).read_bytes() and home.git("diff").out == ""
    assert b"staged here" not in world.everything()
