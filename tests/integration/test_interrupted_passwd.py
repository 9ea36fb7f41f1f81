"""However `passwd -g` ends, no later turn is encrypted under the old passphrase once the new one is on the remote."""

import sys

import pytest

from tests.integration.test_global import NEW, Person, sent

# Runs `passwd -g`, and exits without clean-up at the first call of the function that the arguments name.
INTERRUPTED_PASSWD = """
import os, pkgutil, sys
setattr(pkgutil.resolve_name(sys.argv[1]), sys.argv[2], lambda *arguments, **options: os._exit(9))
sys.argv[1:] = ["passwd", "-g"]
from git_agentsync.cli.main import main
main()
"""


@pytest.mark.parametrize(
    ("owner", "function", "is_changed"),
    [
        ("git_agentsync.git.remote:Remote", "push", False),
        ("git_agentsync.install.global_keys:MasterKey", "_keep", True),
        ("git_agentsync.install.joining", "rekey", True),
        ("git_agentsync.install.joining", "rekey_remotely", True),
    ],
)
@pytest.mark.sample(1)
def test_an_interrupted_passwd_leaks_nothing_and_is_finished_later(world, owner, function, is_changed):
    person = Person(world)
    desk, laptop = person.machine("desk"), person.machine("laptop")
    person.set_up(desk, "init")
    person.set_up(laptop, "unlock")
    (here, session), (elsewhere, _) = sent(person, desk, "a"), sent(person, laptop, "b")
    old_key_holder = person.clone(laptop, "a")
    desk.run(sys.executable, "-c", INTERRUPTED_PASSWD, owner, function, status=9, env={"AGENTSYNC_NEW_PASSPHRASE": NEW})

    here.sim.turn(session, "later")
    here.git("push")
    old_key_holder.tool("sync", status=None)
    assert old_key_holder.prompts(session) == ["about a"]

    desk.tool("sync", "-g", env={"AGENTSYNC_PASSPHRASE": NEW if function == "_keep" else None})
    assert here.states() == {session: "synced"}
    elsewhere.tool("sync", status=1 if is_changed else 0)
    laptop.tool("unlock", "-g", env={"AGENTSYNC_PASSPHRASE": NEW})
    old_key_holder.tool("sync")
    assert old_key_holder.prompts(session) == ["about a", "later"]
