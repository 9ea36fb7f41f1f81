"""Remotes that refuse, limit, hide or hang, and how often they are connected to."""

import os
import threading
from contextlib import closing

import pytest

from git_agentsync.core import layout
from git_agentsync.util.lock import hold_lock
from tests.support.http import Server
from tests.support.machines import exchange

BRANCH = "refs/heads/agentsync-sessions"
NOT_A_BRANCH = '[ "${ref#refs/heads/}" = "$ref" ]'


@pytest.fixture
def server(world):
    with closing(Server(world)) as server:
        yield server


def start_large(machine, size):
    """Start a session that takes about so many bytes in git."""
    session = machine.start()
    machine.sim.turn(session, "large", output=os.urandom(size).hex())
    return session


@pytest.mark.parametrize("init_options", [[], ["--ref"]])
def test_a_remote_that_takes_only_branches(world, init_options):
    world.refuse(NOT_A_BRANCH, "only branches here")
    office = world.clone("office")
    office.commit()
    office.git("push")
    office.tool("init", *init_options)
    session = office.start()
    said = office.git("push").err
    assert said.count("only branches here") == 1 and "on the branch agentsync-sessions" in said
    assert b"[skip ci]" in world.on_remote("log", "-1", BRANCH)
    home = world.join("home", "--single-branch")
    home.sim.turn(session, "at home")
    assert "branch" not in home.git("push").err
    office.git("pull")
    assert office.prompts(session) == ["base", "at home"] and office.is_clean()
    assert office.json("status")["problems"] == [] and home.json("status")["branch"] == "agentsync-sessions"


def test_our_branch_is_never_a_remotes_first(world):
    world.refuse(f'{NOT_A_BRANCH} || ! echo "$ref" >>order')
    office = world.clone("office")
    office.tool("init")
    session = office.start()
    assert "first" in office.tool("sync", status=1).err and world.refs() == {}
    office.git("push")
    office.wait_for_background()
    assert (world.remote / "order").read_text().split()[:2] == ["refs/heads/main", BRANCH]
    assert world.join("home").listed() == [session]


def test_a_remote_that_takes_nothing_of_ours(world, server, office, home):
    server.serve(office)
    world.refuse('[ "$ref" != refs/heads/main ]', "main only")
    session = start_large(office, 200_000)
    assert "sessions do not travel" in office.git("push").err
    for _ in range(2):
        server.uploaded = 0
        assert "sessions do not travel" in office.git("push").err and server.uploaded < 10_000
    status = office.tool("status").out
    assert "main only" in status and session[:8] in status and "`git agentsync sync` sends" not in status
    world.refuse("false")
    exchange(office, home)
    assert home.listed() == [session] and BRANCH not in world.refs() and office.json("status")["problems"] == []


def test_what_happened_in_the_background_is_said_at_the_next_push(world, office):
    world.refuse(NOT_A_BRANCH, "only branches here")
    office.git("config", "agentsync.wait", "0")
    office.start()
    assert "in the background" in office.git("push").err
    office.wait_for_background()
    assert "only branches here" in office.git("push").err and "only branches here" not in office.git("push").err


def test_the_refs_commits_are_the_users(world, office, session):
    assert set(world.on_remote("log", "--format=%ae %ce", layout.VAULT_REF).split()) == {b"me@example.invalid"}


@pytest.mark.parametrize("limit", ["receive.maxInputSize", "HTTP 413"])
@pytest.mark.sample(1)
def test_a_push_is_cut_into_parts_and_one_segment_holds_back_only_its_session(world, server, office, home, limit):
    def too_large(handler, body):
        return len(body) > 200_000 and handler.wfile.write(b"HTTP/1.0 413 Too Large\r\n\r\n")

    server.serve(office)
    if limit == "HTTP 413":
        server.fault = too_large
    else:
        world.on_remote("config", limit, "200000")
    small, large = [start_large(office, 60_000) for _ in range(8)], start_large(office, 400_000)
    office.git("push")
    office.wait_for_background()
    home.git("pull")
    assert sorted(home.listed()) == sorted(small) and office.states()[large] == "deferred"
    assert large[:8] in office.json("status")["problems"][0]["cause"]
    assert server.count(office, "push") == 1
    server.fault = lambda handler, body: False
    world.on_remote("config", "receive.maxInputSize", "0")
    office.tool("sync")
    home.git("pull")
    assert large in home.listed() and office.json("status")["problems"] == []


def test_an_upload_resumes_where_it_broke(server, office, home):
    def flaky(handler, body):
        return len(body) > 150_000  # hangs up with no answer

    server.serve(office)
    sessions, server.fault = [start_large(office, 50_000) for _ in range(6)], flaky
    office.tool("sync")
    home.git("pull")
    assert sorted(home.listed()) == sorted(sessions)


@pytest.mark.parametrize("pull", [[], ["--prune"], ["origin", "main"]])
@pytest.mark.sample(1)
def test_a_ref_that_was_deleted_is_sent_again(world, office, session, pull):
    world.on_remote("update-ref", "-d", layout.VAULT_REF)
    office.git("pull", *pull)
    assert "Nothing is waiting" not in office.tool("status").out
    office.git("push")
    assert world.join("laptop").listed() == [session] and "Nothing is waiting" in office.tool("status").out


def test_a_hidden_ref_is_reported_and_sessions_take_the_branch(world, server, office, home, session):
    server.serve(home)
    world.on_remote("config", "uploadpack.hideRefs", "refs/agentsync")
    home.git("pull", "origin", "main")
    home.sim.turn(session, "at home")
    server.connections = 0
    assert "hides the ref" in home.git("push").err and server.connections == 4
    office.git("pull")
    assert office.prompts(session) == ["base", "at home"]


def test_a_stalled_upload_goes_on_in_the_background(world, server, office, home, session):
    server.serve(office)
    stalled, released = threading.Event(), threading.Event()
    server.fault = lambda handler, body: b"refs/agentsync" in body[:300] and not (stalled.set() or released.wait(120))
    office.git("config", "agentsync.wait", "1")
    office.sim.turn(session, "slow")
    office.commit()
    assert "in the background" in office.git("push").err
    assert stalled.wait(120)  # on a slow machine, the upload itself begins in the background
    assert world.refs()["refs/heads/main"] == office.head() and office.states() == {session: "unsent"}
    assert "still under way" in office.tool("status").out
    released.set()
    office.wait_for_background()
    home.git("pull")
    assert home.prompts(session) == ["base", "slow"] and office.states() == {session: "synced"}


def test_connections_and_a_race(world, server, office, home, session):
    server.serve(office, home)
    assert (server.count(office, "push"), server.count(office, "pull")) == (1, 1)
    home.sim.turn(session, "home")
    assert server.count(home, "push") == 2
    for prompt in ("office", "office again"):
        office.sim.turn(session, prompt)
        assert server.count(office, "push") == 3 and office.states()[session] in ("synced", "incoming")
        assert server.count(home, "pull") == 1 and prompt in home.prompts(session)
        assert (server.count(office, "push"), server.count(home, "push")) == (1, 1)
    home.sim.turn(session, "last")
    assert server.count(home, "push") == 2
    assert [ref for ref in world.refs() if "agentsync" in ref] == [layout.VAULT_REF]
    assert len(world.join("laptop").prompts(session)) == 5


def test_forget_also_clears_a_side_ref(world, server, office, home, session):
    server.serve(office)
    home.sim.turn(session, "home")
    home.git("push")
    secret = start_large(office, 100_000)
    office.git("push")
    assert len([ref for ref in world.refs() if "agentsync" in ref]) == 2
    office.tool("forget", secret, "-y")
    world.on_remote("gc", "--prune=now", "--quiet")
    assert world.size() < 50_000


def test_a_remote_that_refuses_rewrites_still_takes_a_forget(world, office, home, session):
    world.refuse('! git merge-base --is-ancestor "$old" "$new"', "no force pushes")
    assert "history keeps the ciphertext" in office.tool("forget", session, "-y").err
    other = office.start()
    exchange(office, home)
    assert world.join("laptop").listed() == [other]


def test_each_push_url_gets_the_ref(world, office, home, session):
    mirror = world.bare("mirror.git")
    for url in (world.remote, mirror):
        office.git("remote", "set-url", "--add", "--push", "origin", url)
    for prompt in ("one", "two"):
        office.sim.turn(session, prompt)
        office.git("push")
    home.git("pull")
    world.remote = mirror
    assert world.join("laptop").prompts(session) == home.prompts(session) == ["base", "one", "two"]


def test_a_push_url_other_than_the_fetch_url(world, office, home, session):
    fork = world.bare("fork.git")
    for machine in (office, home):
        machine.git("remote", "set-url", "--push", "origin", fork)
    for source, target in ((office, home), (home, office)):
        source.sim.turn(session, source.home.name)
        exchange(source, target)
    assert office.prompts(session) == home.prompts(session) == ["base", "office", "home"]
    assert office.states() == {session: "synced"}


def test_a_new_url_gets_everything(world, office, session):
    world.remote = world.bare("moved.git")
    office.git("remote", "set-url", "origin", world.remote)
    assert office.states() == {session: "unsent"}
    office.git("push")
    assert world.join("laptop").listed() == [session]


@pytest.mark.parametrize("init_options", [["--commits"]])
def test_a_fetch_never_pushes(world, office, home):
    start_large(office, 2_000_000)
    office.commit()
    world.refuse('[ "$ref" = refs/heads/protected ]')
    office.git("push", "origin", "HEAD:protected", status=1)
    office.start()
    office.tool("export")
    home.commit()
    home.git("push")
    before = world.refs()
    office.git("fetch")
    assert world.refs() == before


@pytest.mark.parametrize(
    ("pull", "then"), [([], []), (["origin", "main"], ["rebase"]), (["origin", "main"], ["merge", "--no-edit"])]
)
@pytest.mark.sample(1)
def test_a_pull_that_git_refuses_still_brings_the_sessions(office, home, session, pull, then):
    home.commit()
    office.sim.turn(session, "fetched")
    office.commit()
    office.git("push")
    home.git("pull", *pull, status=128)
    if then:
        home.git(*then, "origin/main")
    assert home.prompts(session) == ["base", "fetched"]


def test_a_push_that_loses_a_race_with_forget_brings_nothing_back(world, server, office, home, session):
    secret = start_large(office, 100_000)
    exchange(office, home)
    server.serve(home)
    office.tool("forget", secret, "-y")
    home.sim.turn(session, "unrelated")
    home.git("push")
    world.on_remote("gc", "--prune=now", "--quiet")
    assert world.size() < 50_000 and world.join("laptop").prompts(session) == ["base", "unrelated"]


def test_a_push_that_loses_a_race_with_prune_sends_the_session_whole(world, server, office, home):
    old = office.start("old")
    os.utime(office.sim.path(old), (office.sim.path(old).stat().st_mtime - 100 * 86400,) * 2)
    office.tool("export", old)
    office.git("push")
    server.serve(office)
    home.tool("prune", "--older-than", "90d", "-y")
    office.sim.turn(old, "continued")
    office.git("push")
    assert world.join("laptop").prompts(old) == ["old", "continued"]


def test_a_push_with_news_restores_a_deleted_ref(world, server, office, session):
    server.serve(office)
    world.on_remote("update-ref", "-d", layout.VAULT_REF)
    office.sim.turn(session, "news")
    assert server.count(office, "push") == 3 and world.join("laptop").prompts(session) == ["base", "news"]


def test_forget_also_clears_the_branch_that_another_clone_uses(world, office, home):
    world.refuse(NOT_A_BRANCH)
    secret = start_large(home, 100_000)
    home.git("push")
    world.refuse("false")
    office.tool("forget", secret, "-y")
    world.on_remote("gc", "--prune=now", "--quiet")
    assert world.size() < 50_000 and "Nothing is waiting" in office.tool("status").out


@pytest.mark.parametrize("how", ["pushDefault", "pushInsteadOf", "added again"])
@pytest.mark.sample(1)
def test_a_pull_that_does_not_bring_our_ref_fetches_it(world, office, home, session, how):
    fork = world.bare("fork.git")
    for machine in (office, home):
        if how == "pushDefault":
            machine.git("remote", "add", "fork", fork)
            machine.git("config", "remote.pushDefault", "fork")
        elif how == "pushInsteadOf":
            machine.git("config", f"url.{fork.as_uri()}.pushInsteadOf", world.remote.as_uri())
        else:
            machine.git("config", "--unset-all", "remote.origin.fetch", "agentsync")
    office.sim.turn(session, "more")
    exchange(office, home)
    assert home.prompts(session) == ["base", "more"] and office.json("status")["problems"] == []


@pytest.mark.parametrize("lock", ["the clone's", "the user's"])
def test_a_pull_does_not_wait_for_another_run(office, home, session, lock):
    office.sim.turn(session, "more")
    office.git("push")
    home.git("config", "agentsync.wait", "0.1")
    with hold_lock(home.root / ".git/agentsync/lock" if lock == "the clone's" else home.home / ".agent-sync/lock"):
        assert "in the background" in home.git("pull").err
    home.wait_for_background()
    assert home.prompts(session) == ["base", "more"]
