"""Passphrases and keys over a repository's life."""

import json
import unicodedata

import pytest

from git_agentsync.core import layout
from git_agentsync.crypto import keyfile
from git_agentsync.crypto.cipher import DataKey
from git_agentsync.crypto.keyring import Keyring
from tests.support.machines import PASSPHRASE, exchange

NEW = "thimble orchard café velvet"
CHANGING = {"AGENTSYNC_NEW_PASSPHRASE": NEW}
WITH_NEW = {"AGENTSYNC_PASSPHRASE": NEW}


@pytest.fixture
def init_options():
    return ["--commits"]


@pytest.mark.parametrize("command", ["unlock", "init"])
def test_a_wrong_passphrase_changes_nothing(world, office, command):
    home = world.clone("home")
    config = (home.root / ".git/config").read_bytes()
    assert "wrong passphrase" in home.refused(command, env=WITH_NEW)
    assert (home.root / ".git/config").read_bytes() == config and not (home.root / ".git/agentsync").exists()


@pytest.mark.parametrize("weak", ["short", "password123", "aaaaaaaaaaaaaaaa", "1234567890123"])
def test_a_weak_passphrase_is_refused(world, weak):
    office = world.clone("office")
    assert "random words, such as" in office.refused("init", env={"AGENTSYNC_PASSPHRASE": weak})
    assert [path.name for path in office.root.iterdir()] == [".git"]


def test_passwd_shuts_out_the_old_passphrase(world, office, home, session):
    assert "already has" in office.refused("passwd")
    assert "still opens" in office.tool("passwd", env=CHANGING).out
    office.sim.turn(session, "after")
    office.commit()
    office.git("push")

    old = world.clone("old")
    said = old.tool("unlock", status=1).said
    assert "passphrase was changed" in said and "Unlocked" not in said
    assert "after" not in old.tool("show", session).out and "base" in old.tool("show", session).out
    fresh = world.clone("fresh")
    fresh.tool("unlock", env={"AGENTSYNC_PASSPHRASE": unicodedata.normalize("NFD", NEW)})
    assert fresh.prompts(session) == ["base", "after"]

    home.sim.turn(session, "at home")
    assert "unlock" in home.git("pull").err
    before = world.refs()[layout.VAULT_REF]
    home.commit()
    home.git("push")
    assert world.refs()[layout.VAULT_REF] == before and len(home.segments()) == 2
    home.tool("unlock", env=WITH_NEW)
    exchange(home, office)
    assert sorted(home.prompts(session)) == sorted(office.prompts(session)) == ["after", "at home", "base"]
    assert home.is_clean() and office.is_clean()


@pytest.mark.parametrize("cure", ["unlock there", "import here"])
@pytest.mark.sample(1)
def test_segments_under_a_retired_key_come_only_on_request(office, home, session, cure):
    home.sim.turn(session, "late")
    home.commit()
    office.tool("passwd", env=CHANGING)
    home.git("push")
    assert "retired key" in office.git("pull").err
    assert office.prompts(session) == ["base"]
    if cure == "unlock there":
        home.tool("unlock", env=WITH_NEW)
    else:
        office.tool("import", session)
    exchange(home, office)
    assert office.prompts(session) == ["base", "late"] and office.json("status")["problems"] == []


@pytest.mark.default_wait
def test_a_retirement_outlives_its_file_and_a_lock(world, office, home):
    before = world.refs()[layout.VAULT_REF]
    office.tool("passwd", env=CHANGING)
    home.git("pull")
    world.on_remote("update-ref", layout.VAULT_REF, before)
    home.git("update-ref", "-d", layout.VAULT_REF)
    home.tool("lock")
    assert "passphrase was changed" in home.tool("unlock", status=1).err


def test_a_forgotten_passphrase_costs_only_the_channel(world, office, home, session):
    office.tool("lock")
    office.tool("init", "--new-key", env=WITH_NEW)
    office.git("push")
    assert office.json("status")["problems"] == []
    laptop = world.clone("laptop")
    laptop.tool("unlock", env=WITH_NEW)
    assert laptop.prompts(session) == ["base"]

    home.sim.turn(session, "at home")
    assert "unlock" in home.git("pull").err
    home.tool("unlock", env=WITH_NEW)
    exchange(home, laptop)
    assert laptop.prompts(session) == ["base", "at home"]


@pytest.mark.parametrize("mode", [[], ["--ref"]])
@pytest.mark.sample(1)
@pytest.mark.default_wait
def test_two_machines_that_each_ran_init(world, mode):
    office = world.clone("office")
    office.commit()
    office.git("push")
    home = world.clone("home")
    sessions = []
    for machine in (office, home):
        machine.tool("init", *mode)
        sessions.append(machine.start())
        machine.commit()
    exchange(office, home)
    exchange(home, office)
    for machine in (office, home):
        assert "unlock" in machine.tool("status").out
        machine.tool("unlock")
    home.sim.turn(sessions[0], "at home")
    exchange(home, office)
    assert sorted(office.listed()) == sorted(home.listed()) == sorted(sessions)
    assert office.prompts(sessions[0]) == ["base", "at home"] and office.is_clean() and home.is_clean()


@pytest.mark.parametrize("mode", [[], ["--ref"]])
@pytest.mark.sample(1)
def test_teammates_neither_see_nor_hear_of_each_others_sessions(world, mode):
    office = world.first(*mode)
    teammate = world.clone("teammate", email="teammate@example.invalid")
    teammate.passphrase = NEW
    teammate.tool("init", "--new-key", *mode)
    sessions = {}
    for machine in (teammate, office, teammate):
        assert "unlock" not in machine.git("pull").err
        sessions.setdefault(machine, []).append(machine.start())
        machine.commit()
        machine.git("push")
    office.git("pull")
    for machine, own in sessions.items():
        assert sorted(machine.states()) == sorted(own) and machine.json("status")["problems"] == []
        assert machine.is_clean()
    office.tool("forget", *sessions[office], "-y")
    exchange(office, teammate)
    exchange(teammate, office)
    assert len(teammate.segments(layout.TRACKING_REF)) == 3  # two of theirs, and our tombstone


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kdfParams": {"memoryKib": 1 << 30}}, "Argon2 cost"),
        ({"version": 2}, "upgrade"),
        ({"hint": "0000"}, "wrong"),
        ({"salt": "AAAA"}, "salt"),
    ],
)
@pytest.mark.default_wait
@pytest.mark.sample(1)
def test_a_key_file_that_was_changed(world, office, change, message):
    (path,) = (office.root / layout.KEYS).iterdir()
    office.commit(path.relative_to(office.root), json.dumps(json.loads(path.read_text()) | change), "--no-verify")
    office.git("push", "--no-verify")
    assert world.join("laptop").is_clean()  # the ref has the good one
    world.on_remote("update-ref", "-d", layout.VAULT_REF)
    assert message in world.clone("home").refused("unlock")
    assert PASSPHRASE.encode() not in world.everything()


@pytest.mark.default_wait
def test_an_aborted_commit_leaves_no_key_file_in_the_way(office, home, session):
    office.tool("passwd", env=CHANGING)
    home.git("pull")
    home.tool("unlock", env=WITH_NEW)
    home.sim.turn(session, "at home")
    home.write("README")
    home.git("commit", "-a", status=1)
    home.git("restore", "README")
    office.sim.turn(session, "more")
    office.commit()
    exchange(office, home)
    assert home.is_clean() and office.is_clean() and len(list((office.root / layout.KEYS).iterdir())) == 2


def test_what_was_forgotten_stays_so_under_a_new_key(world):
    office = world.first("--ref")
    session = office.start()
    office.git("push")
    home = world.join("home")
    away = world.remote.rename(world.folder / "away")
    home.tool("forget", session, "-y")
    away.rename(world.remote)
    office.tool("passwd", env=CHANGING)
    home.tool("unlock", env=WITH_NEW)
    home.git("push")
    laptop = world.clone("laptop")
    laptop.tool("unlock", env=WITH_NEW)
    assert laptop.listed() == []
    home.tool("lock")
    home.tool("init", "--ref", "--new-key")
    assert "agentsync: sent" not in home.git("push").err and home.states() == {session: "forgotten"}


@pytest.mark.parametrize("backwards", [False, True])
def test_a_retired_key_has_no_say(tmp_path, backwards):
    first, second, third = keys = [DataKey(bytes([number]) * 32) for number in range(3)]
    files = [
        keyfile.create_key_file(third, NEW, "00", "", {first: ["early"], second: []}),
        keyfile.create_key_file(second, NEW, "00", "", {first: ["early", "forged"]}),
        keyfile.create_key_file(first, NEW, "00", "", abandons=[third.id]),
    ]
    keyring = Keyring(tmp_path)
    keyring.add(keys, "00")
    for data in files[:: -1 if backwards else 1]:
        keyring.record_retirements(keyfile.KeyFile(data))
    keyring = Keyring(tmp_path)
    assert keyring.usable_ids == [third.id]
    assert (keyring.is_trusted(first.id, "early"), keyring.is_trusted(first.id, "forged")) == (True, False)
