"""A ref with so many segments that new ones go into shards."""

import pytest

from git_agentsync.core import layout
from tests.support.machines import exchange


def list_locations(world, remote=None):
    return world.on_remote("ls-tree", "-r", "--name-only", layout.VAULT_REF, remote=remote).decode().split()


def list_sharded(world, remote=None):
    return [location for location in list_locations(world, remote) if location.startswith(layout.SHARDS)]


def change_ref(world, lines):
    start = f"commit {layout.VAULT_REF}\ncommitter T <t@example.invalid> 1 +0000\ndata 0\nfrom {layout.VAULT_REF}^0\n"
    world.on_remote("fast-import", "--quiet", input=(start + "".join(f"{line}\n" for line in lines)).encode())


def blob_at(world, location):
    return world.on_remote("rev-parse", f"{layout.VAULT_REF}:{location}").decode().strip()


def fill(world):
    """Fill the remote's ref with a teammate's segments."""
    teammate = world.clone("teammate", email="teammate@example.invalid")
    teammate.passphrase = "thimble orchard velvet"
    teammate.tool("init", "--new-key", "--ref")
    teammate.start()
    teammate.git("push")
    oid = blob_at(world, list_locations(world)[-1])
    names = (f"{number:03x}".ljust(32, "1") for number in range(layout.SHARDING_THRESHOLD))
    change_ref(world, (f"M 100644 {oid} {layout.get_segment_path(name)}" for name in names))


@pytest.fixture
def session(world, office, home):
    """A session on both machines, which began in a shard."""
    world.run_cached(lambda: fill(world), "fill")
    assert layout.NOTICE_PATH not in list_locations(world)
    office.git("pull")
    started = office.start()
    exchange(office, home)
    assert len(list_sharded(world)) == 1 and layout.NOTICE_PATH in list_locations(world)
    return started


def test_a_turn_adds_little_and_a_fork_arrives_whole(world, office, home, session):
    before = world.size()
    office.sim.chain(session, {"type": "user", "message": {"role": "user", "content": "office"}})
    office.git("push")
    assert 0 < world.size() - before < 2000
    home.sim.turn(session, "home")
    exchange(home, office)
    tip = world.refs()[layout.VAULT_REF]
    office.lose_caches()
    for machine in (office, home, world.join("laptop")):
        machine.git("push")
        assert sorted(machine.prompts(session)) == ["base", "home", "office"]
        assert machine.json("status")["problems"] == []
    assert len(list_sharded(world)) == 3 and world.refs()[layout.VAULT_REF] == tip


def test_forgetting_takes_every_copy_and_leaves_its_tombstone_unsharded(world, office, home, session):
    (location,), before = list_sharded(world), set(list_locations(world))
    change_ref(
        world, [f"M 100644 {blob_at(world, location)} {layout.get_canonical_path(location)}"]
    )  # as release 1.0 may
    home.git("pull")
    assert "on the remote" in office.tool("ignore", session).err
    office.tool("ignore", "--undo", session)
    home.tool("forget", session, "-y")
    exchange(office, home)
    (tombstone,) = set(list_locations(world)) - before
    assert (
        list_sharded(world) == []
        and tombstone.startswith(layout.SESSIONS)
        and tombstone != layout.get_canonical_path(location)
    )


def test_a_second_remote_gets_a_segment_that_the_first_has_twice(world, office, session):
    (location,) = list_sharded(world)
    change_ref(world, [f"M 100644 {blob_at(world, location)} {layout.SHARDS}/7/{location[-32:]}"])
    second = world.bare("second.git")
    for url in (world.remote, second):
        office.git("remote", "set-url", "--add", "--push", "origin", url.as_uri())
    office.tool("sync")
    assert [each[-32:] for each in list_sharded(world, second)] == [location[-32:]]
    assert layout.NOTICE_PATH in list_locations(world, second) and office.states() == {session: "synced"}


@pytest.mark.parametrize("init_options", [["--commits"]])
def test_commits_keep_a_sharded_segment_at_its_path(world, office, home, session):
    office.sim.turn(session, "more")
    office.commit()
    before = len(list_locations(world))
    exchange(office, home)
    home.git("push")
    assert (
        sorted(map(layout.get_canonical_path, list_sharded(world))) == home.segments()
        and len(list_locations(world)) == before + 1
    )
    assert b"more" in b"".join((home.root / path).read_bytes() for path in home.segments()) and home.is_clean()


def test_a_segment_under_another_name_is_reported_and_put_back(world, office, home, session):
    (location,) = list_sharded(world)
    other = f"{location[:-32]}{'f' * 32}"
    change_ref(world, [f"D {location}", f"M 100644 {blob_at(world, location)} {other}"])
    assert f"{other} is not imported" in home.git("pull").err
    home.git("push")
    assert location in list_sharded(world)


def test_an_ignored_session_does_not_leave_its_shard_in_a_mirror_push(office, session):
    private = office.start()
    office.tool("export")
    (office.home / ".agent-sync/ignored/claude-code").mkdir(parents=True)
    (office.home / ".agent-sync/ignored/claude-code" / private).touch()
    assert "ignored" in office.git("push", "--mirror", status=1).err


def test_an_edited_file_of_a_sharded_segment_is_added_as_it_was(world, office, session):
    office.tool("export", session)
    office.git("reset")
    ((location,), (file,)) = list_sharded(world), (office.root / layout.SESSIONS).glob("*/*")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    office.git("add", "-f", file)
    assert office.git("rev-parse", f":{layout.get_canonical_path(location)}").out.strip() == blob_at(world, location)
