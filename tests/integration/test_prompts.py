"""Questions at a terminal: no lock is held meanwhile, and what was checked before is checked again."""

import pytest

from tests.support.machines import PASSPHRASE, exchange
from tests.support.terminal import Terminal


def at_terminal(machine, *args):
    return Terminal(machine, "git", "agentsync", *args)


@pytest.mark.parametrize("init_options", [[], ["--commits"]])
@pytest.mark.sample(1)
def test_rollback_spares_a_turn_made_at_its_prompt(office, home, session):
    office.sim.turn(session, "imported")
    exchange(office, home)
    rollback = at_terminal(home, "rollback", session).expect("Undo it?")
    home.sim.turn(session, "only here")
    assert "still at work" not in home.commit().said
    assert rollback.answer("[y/N]", "y").finish() == 1 and "continued here" in rollback.said
    assert home.prompts(session) == ["base", "imported", "only here"]


def test_rollback_undoes_only_the_import_that_it_showed(office, home, session):
    rollback = at_terminal(home, "rollback", session).expect("Undo it?")
    office.sim.turn(session, "newer")
    exchange(office, home)
    assert rollback.answer("[y/N]", "y").finish() == 1 and home.prompts(session) == ["base", "newer"]


def test_a_session_that_is_ignored_at_the_prompt_is_not_written_to_a_file(world, office, session):
    file = world.folder / "out.json"
    export = at_terminal(office, "export", session, "-o", file, "--plain").expect("unencrypted?")
    office.tool("ignore", session)
    assert export.answer("[y/N]", "y").finish() == 1 and not file.exists()


def test_unlock_allows_for_a_typo(world, office):
    session = office.start()
    office.git("push")
    home = world.clone("home")
    unlock = at_terminal(home, "unlock").answer("Passphrase", "a typo").answer("Passphrase", PASSPHRASE)
    assert unlock.finish() == 0 and home.listed() == [session]


@pytest.mark.parametrize(("reply", "commits"), [("y", 1), ("n", 2)])
def test_init_offers_the_ref_before_it_commits_to_a_shared_history(world, reply, commits):
    office = world.clone("office")
    office.commit(None, None, "--author=Other <other@example.invalid>")
    init = at_terminal(office, "init").answer("other authors", reply)
    assert init.answer("New passphrase", PASSPHRASE).answer("Once more", PASSPHRASE).finish() == 0
    assert int(office.git("rev-list", "--count", "HEAD").out) == commits
