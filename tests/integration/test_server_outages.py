"""A server that fails for a while is tried again, and does not move sessions to a branch."""

import pytest

from git_agentsync.core import layout


@pytest.mark.parametrize("reason", ["fatal error in commit_refs", "an error that no pattern knows"])
@pytest.mark.sample(1)
def test_two_rejections_in_a_row_create_no_branch(world, office, home, session, reason):
    world.refuse("echo >>attempts; [ $(wc -l <attempts) -le 2 ]", reason)
    office.sim.turn(session, "second")
    office.tool("sync")
    home.git("pull")
    assert home.prompts(session) == ["base", "second"] and set(world.refs()) == {"refs/heads/main", layout.VAULT_REF}
