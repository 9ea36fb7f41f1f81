"""Segments that were written under a key after `passwd` on another machine had retired it."""

import pytest

from git_agentsync.core import layout
from tests.support.machines import exchange

NEW_PASSPHRASE = "thimble orchard café velvet"


@pytest.fixture
def init_options():
    return ["--ref"]


@pytest.mark.parametrize("remedy", ["unlock there", "import here"])
@pytest.mark.sample(1)
def test_late_segments_keep_their_alias_and_checkout(world, office, home, session, remedy):
    office.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": NEW_PASSPHRASE})
    home.sim.turn(session, "aliased")
    home.tool("export", session, "--alias", "milestone")
    home.sim.turn(session, "later")
    home.tool("export", session)
    expected_log = home.json("log")[:2]
    home.commit()
    if remedy == "unlock there":
        home.git("pull")
        home.lose_caches()
        home.git("gc", "--quiet", "--prune=now")
        home.tool("unlock", env={"AGENTSYNC_PASSPHRASE": NEW_PASSPHRASE})
        home.git("push")
        assert not home.git("for-each-ref", layout.LATE_REF).out
    else:
        # A push that does not know of the retirement yet leaves its segments on a side ref.
        home.git("push", "--no-verify", "origin", f"+{layout.VAULT_REF}:{layout.VAULT_REF}-00000000")
        office.git("pull")
        office.tool("import", session)
        office.git("push")
    laptop = world.clone("laptop")
    laptop.tool("unlock", env={"AGENTSYNC_PASSPHRASE": NEW_PASSPHRASE})
    assert laptop.prompts(session) == ["base", "aliased", "later"]
    assert laptop.json("log")[:2] == expected_log and laptop.json("status")["problems"] == []
    laptop.tool("import", "milestone")
    (snapshot,) = set(laptop.listed()) - {session}
    assert laptop.prompts(snapshot) == ["base", "aliased"]


def test_late_memory_changes_keep_their_base(office, home):
    there, here = (machine.sim.folder(machine.root) / "memory" for machine in (office, home))
    there.mkdir(parents=True)
    (there / "MEMORY.md").write_bytes(b"- one\n- two\n")
    (there / "obsolete.md").write_bytes(b"obsolete\n")
    exchange(office, home)
    office.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": NEW_PASSPHRASE})
    (there / "MEMORY.md").write_bytes(b"- one\n- 2\n")
    (here / "MEMORY.md").write_bytes(b"- 1\n- two\n")
    (here / "obsolete.md").unlink()
    home.git("push")
    home.tool("unlock", env={"AGENTSYNC_PASSPHRASE": NEW_PASSPHRASE})
    exchange(home, office)
    for directory in (there, here):
        assert {path.name: path.read_bytes() for path in directory.iterdir()} == {"MEMORY.md": b"- 1\n- 2\n"}
