"""The user's fetch and our transfers write different refs, and still agree on what the remote has."""

import pytest

from git_agentsync.core import layout


@pytest.fixture
def init_options():
    return ["--ref"]


def run_during_next_fetch(machine, command):
    """Have the remote run `command` once, after a fetch has read its local refs and before it updates them."""
    script = f"""#!/bin/sh
git config --global --unset uploadpack.packObjectsHook
(unset $(git rev-parse --local-env-vars) GIT_REFLOG_ACTION; cd '{machine.root}' && {command}) </dev/null >&2 || exit
exec "$@"
"""
    hook = machine.write("../pack-objects-hook", script, executable=True)
    machine.git("config", "--global", "uploadpack.packObjectsHook", f"'{hook}'")


@pytest.mark.parametrize("only_branches", [False, True])
def test_pull_succeeds_while_sync_fetches_and_pushes(world, office, home, only_branches):
    if only_branches:
        world.on_remote("update-ref", "-d", layout.VAULT_REF)
        world.refuse('[ "${ref#refs/heads/}" = "$ref" ]')
    session = office.start()
    office.tool("sync")
    home.git("pull")
    office.sim.turn(session, "second")
    office.tool("sync")
    other_session = home.start("from home")

    run_during_next_fetch(home, "git agentsync sync")
    home.git("pull")

    assert "packObjectsHook" not in (home.home / ".gitconfig").read_text()
    assert home.prompts(session) == ["base", "second"]
    home.git("push")
    office.git("pull")
    assert office.prompts(other_session) == ["from home"]
    assert set(home.states().values()) == {"synced"}


def test_an_older_pull_does_not_hide_what_sync_fetches(office, home, session):
    home.sim.turn(session, "second")
    home.git("push")
    home.git("pull")  # brings nothing new, so only git's own ref moves
    office.git("pull")
    office.sim.turn(session, "third")
    office.git("push")
    home.tool("sync")
    assert home.prompts(session) == ["base", "second", "third"]


@pytest.mark.parametrize("pulled_before", [False, True])
def test_a_rewound_remote_gets_the_turn_again(world, office, home, session, pulled_before):
    office.git("pull")
    old_tip = world.refs()[layout.VAULT_REF]
    office.sim.turn(session, "second")
    for command in ("push", *(["pull"] if pulled_before else []), "push", "push"):
        office.git(command)
    world.on_remote("update-ref", layout.VAULT_REF, old_tip)

    office.git("pull")
    office.git("push")
    home.git("pull")
    assert home.prompts(session) == ["base", "second"]


def test_a_mirror_push_does_not_bring_back_a_forgotten_session(world, office, home, session):
    (segment,) = office.segments(layout.VAULT_REF)
    office.git("pull")
    office.tool("forget", session, "-y")
    home.tool("sync")
    for machine in (office, home):
        machine.git("push", "--mirror")
        machine.wait_for_background()
        assert segment.encode() not in world.on_remote("rev-list", "--objects", "--all")


def test_our_push_uses_the_connection_settings_of_the_remote(world, office):
    log = world.folder / "receive-pack.log"
    office.git("config", "remote.origin.receivepack", f"echo run >>'{log}'; git receive-pack")
    office.start()
    office.tool("sync")
    assert log.read_text() == "run\n" and office.git("remote").out == "origin\n"
