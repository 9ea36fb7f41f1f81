"""Sessions in a repository of their own."""

import socket

import pytest

from tests.support.machines import Machine, World


@pytest.mark.default_wait
def test_ref_mode_leaves_the_code_and_its_remote_alone(world):
    private = world.bare("private.git")
    office = world.clone("office")
    office.commit("README")
    office.git("push")
    head, public = office.head(), world.everything()
    office.tool("init", "--ref", "--remote", private)
    session = office.start()
    office.git("push")
    assert (office.head(), world.everything()) == (head, public)
    office.commit("README")
    assert sorted(path.name for path in office.root.iterdir()) == [".git", "README"]
    assert office.git("ls-files").out == "README\n"

    other = World(world.folder / "other").first("--ref", "--remote", private)
    theirs = other.start()
    other.git("push")
    assert len(world.refs(private)) == 2 and theirs != session
    home = world.clone("home", "--depth=1")
    assert "--remote" in home.refused("unlock")
    home.tool("unlock", "--remote", private)
    assert home.listed() == [session]
    assert "--ref" in home.refused("init")


@pytest.mark.default_wait
def test_a_clone_from_another_address_finds_the_projects_ref(world):
    private = world.bare("private.git")
    office = world.first("--ref", "--remote", private)
    session = office.start()
    office.git("push")
    home = Machine(world.folder / "home", "app")
    home.git("clone", office.root, ".")
    home.git("remote", "add", "sessions", private)
    assert "--same-project" in home.tool("unlock", "--remote", "sessions", status=1).err
    home.tool("unlock", "--remote", "sessions", "--same-project")
    assert home.listed() == [session]


def test_an_unreachable_session_remote_fails_nothing(world):
    private = world.bare("private.git")
    office = world.first("--ref", "--remote", private)
    session = office.start()
    away = private.rename(world.folder / "away")
    office.commit()
    assert "cannot reach" in office.git("push").err and "cannot reach" in office.git("pull").err
    status = office.json("status")
    assert [each["id"] for each in status["unsent"]] == [session] and status["problems"]
    office.tool("sync", status=1)
    away.rename(private)
    office.git("push")
    assert office.json("status")["problems"] == [] and office.states() == {session: "synced"}


def test_a_session_remote_that_never_answers_holds_nothing_up(world):
    office = world.first("--ref", "--remote", world.bare("private.git"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        office.git("config", "agentsync.remote", f"git://127.0.0.1:{silent.getsockname()[1]}/sessions")
        office.git("config", "agentsync.wait", "0.1")
        office.start()
        office.commit()
        assert "in the background" in office.git("push").err and "in the background" in office.git("pull").err
        assert office.json("status")["unsent"]
    office.wait_for_background()
    assert world.refs()["refs/heads/main"] == office.head()


def test_a_mirror_push_takes_no_session_to_the_codes_remote(world):
    office = world.first("--ref", "--remote", world.bare("private.git"))
    office.start()
    office.git("push")
    assert "--mirror" in office.git("push", "--mirror", status=1).err and list(world.refs()) == ["refs/heads/main"]
