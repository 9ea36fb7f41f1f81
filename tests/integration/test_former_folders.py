"""Sessions in folders that a clone has left, which the soak has found to stay behind."""

import shutil

import pytest


@pytest.mark.parametrize("leaving", ["worktree", "move"])
@pytest.mark.default_wait
def test_a_new_clone_sends_from_folders_that_only_the_hooks_of_a_deleted_one_saw(world, office, home, leaving):
    there = office.at(office.home / "there")
    if leaving == "worktree":
        office.git("worktree", "add", there.root)
    else:
        office.root.rename(there.root)
        there.commit()
    session = there.start()
    for folder in (there.root, office.root):
        shutil.rmtree(folder, ignore_errors=True)

    office.root.mkdir(exist_ok=True)
    office.git("clone", world.remote.as_uri(), ".")
    office.tool("unlock")
    office.git("push")
    home.git("pull")
    assert home.listed() == [session]


@pytest.mark.default_wait
def test_a_new_clone_in_the_place_of_a_deleted_one_goes_on_with_its_sessions(world, office, home, session):
    office.sim.turn(session, "second")
    unsent = office.start()
    shutil.rmtree(office.root)

    office.root.mkdir()
    office.git("clone", world.remote.as_uri(), ".")
    assert "agentsync:" not in office.tool("unlock").err
    office.git("push")
    home.git("pull")
    assert home.prompts(session) == ["base", "second"] and home.prompts(unsent) == ["base"]


@pytest.mark.default_wait
def test_a_new_clone_goes_on_with_a_synced_session_that_names_a_commit_which_was_never_pushed(world):
    office, home = world.first(agent="codex"), world.join("home", agent="codex")
    office.commit()
    session = office.start()
    office.tool("sync")
    office.sim.turn(session, "second")
    shutil.rmtree(office.root)

    office.root.mkdir()
    office.git("clone", world.remote.as_uri(), ".")
    assert "is not sent" not in office.tool("unlock").err
    office.git("push")
    home.git("pull")
    assert home.prompts(session) == ["base", "second"]
