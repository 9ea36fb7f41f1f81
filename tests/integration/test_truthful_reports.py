"""No command reports success while a session is left behind."""

import shutil

from tests.support.machines import exchange


def test_a_synced_session_that_leaves_the_project_is_reported_until_it_is_moved_back(world):
    office = world.first("--ref", agent="copilot-cli")
    home = world.join("home", agent="copilot-cli")
    session = office.start()
    exchange(office, home)
    office.sim.turn(session, "second")
    office.sim.describe(session, cwd="/")

    result = office.tool("sync", status=1)
    assert session in result.err and result.out == ""
    assert office.states() == {session: "deferred"}

    office.tool("import", session)
    exchange(office, home)
    assert home.prompts(session) == ["base", "second"] and office.listed() == home.listed() == [session]
    assert office.json("status")["problems"] == []


def test_a_deleted_session_and_one_that_another_clone_took_are_no_problem(world, office, session):
    deleted = office.start()
    office.git("push")
    office.sim.delete(deleted)
    office.git("clone", world.remote.as_uri(), office.home / "second")
    second = office.at(office.home / "second")
    second.tool("unlock")
    second.tool("import", session)
    second.sim.turn(session, "second")
    office.tool("sync")
    assert office.json("status")["problems"] == []


def test_sync_does_not_claim_completeness_while_a_call_is_held_back(office, session):
    complete = office.tool("sync").out
    office.sim.begin_turn(session, "long")
    office.sim.open(session)
    office.tool("sync")
    assert "status" in office.tool("sync").out and "status" not in complete


def test_export_all_names_each_session_that_it_leaves_out(world, office, session):
    shutil.rmtree(office.root)
    office.root.mkdir()
    office.git("clone", world.bare("another.git").as_uri(), ".")
    office.commit()
    office.tool("init")
    ignored, exported = office.start(), office.start()
    office.tool("ignore", ignored)

    notes = office.tool("export", "--all").err
    assert session in notes and ignored in notes and exported not in notes
    office.tool("export", session)
    assert office.states() == {session: "unsent", ignored: "ignored", exported: "unsent"}
