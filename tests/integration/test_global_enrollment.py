"""Which repositories the global set-up enrolls, at which URL, and within what deadline."""

import sys

import pytest

from tests.integration.test_global import Person, sent, standings


@pytest.fixture
def person(world):
    return Person(world)


def test_init_joins_bare_repositories_and_separate_git_directories(person):
    desk = person.machine("desk")
    desk.git("clone", "--bare", person.project("hidden"), "hidden/.bare")
    desk.write("hidden/.git", "gitdir: ./.bare\n")
    desk.git("-C", "hidden", "worktree", "add", "main")
    desk.git("clone", "--bare", person.project("plain"), "plain.git")
    desk.git("-C", "plain.git", "worktree", "add", "../plain", "main")
    desk.git("clone", "--separate-git-dir", desk.home / "separate.git", person.project("separate"), "separate")
    desk.git("-C", "separate", "worktree", "add", "../linked")
    clones = [desk.at(desk.root / name) for name in ("hidden/main", "plain", "separate")]
    sessions = [clone.start() for clone in clones]

    assert "skipped" not in person.set_up(desk, "init").said
    for clone in clones:
        clone.git("push", "origin", "main")

    assert [clone.states() for clone in clones] == [{session: "synced"} for session in sessions]
    assert standings(desk) == {"main": "joined", "plain": "joined", "separate": "joined"}
    desk.tool("uninstall", "-g")
    assert not any(clone.git("config", "agentsync.remote", status=None).out for clone in clones)


@pytest.mark.skipif(sys.platform == "win32", reason="creating a symlink needs a privilege")
def test_init_names_repositories_outside_and_sends_nothing_of_them(person):
    desk = person.machine("desk")
    for name in ("target", "main"):
        desk.git("clone", person.project(name), desk.home / "disk" / name)
    (desk.root / "symlink").symlink_to(desk.home / "disk/target")
    desk.git("-C", desk.home / "disk/main", "worktree", "add", desk.root / "linked")
    symlink, linked = desk.at(desk.root / "symlink"), desk.at(desk.root / "linked")

    lines = person.set_up(desk, "init").err.splitlines()
    assert any(str(symlink.root) in line and f"init -g {desk.home / 'disk/target'}" in line for line in lines)
    assert any(str(linked.root) in line and "git agentsync unlock" in line for line in lines)
    for clone in (symlink, linked):
        clone.tool("sync", status=1)
    assert not person.refs()

    linked.tool("unlock")
    assert "skipped" not in desk.tool("init", "-g", desk.home / "disk/target").said
    assert standings(desk) == {"main": "joined", "target": "joined"}


def test_init_changes_the_url_of_the_session_repository(person, world):
    desk = person.machine("desk")
    old_url, new_url = "https://forge.invalid/me/sessions.git", "ssh://git@forge.invalid:2222/me/sessions.git"
    other_url, other = "ssh://git@forge.invalid:2223/me/sessions.git", world.bare("other.git")
    for url, path in ((old_url, person.private), (new_url, person.private), (other_url, other)):
        desk.git("config", "--global", "--add", f"url.{path.as_uri()}.insteadOf", url)
    for name in ("present", "absent"):
        person.project(name)
    present, absent = person.clone(desk, "present"), person.clone(desk, "absent")
    desk.tool("init", "-g", "--remote", old_url, ".")

    desk.refused("init", "-g", "--remote", other_url)
    assert not world.refs(other) and desk.json("status", "-g")["global"]["remote"] == old_url

    unmounted = absent.root.rename(world.folder / "unmounted")
    desk.tool("init", "-g", "--remote", new_url)
    unmounted.rename(absent.root)
    assert present.git("config", "agentsync.remote").out.strip() == new_url
    desk.git("config", "--global", "--fixed-value", "--unset", f"url.{person.private.as_uri()}.insteadOf", old_url)
    desk.git("config", "--global", f"url.{(world.folder / 'missing').as_uri()}.insteadOf", old_url)
    sessions = [clone.start() for clone in (present, absent)]
    desk.tool("sync", "-g")
    assert [present.states(), absent.states()] == [{session: "synced"} for session in sessions]
    assert standings(desk) == {"present": "joined", "absent": "joined"}


# Runs the join hook with a clock that passes the deadline when the function named in $LATE_STEP is called.
LATE_HOOK = """
import os, pkgutil, time, types
from git_agentsync.hook import main
from git_agentsync.util import clock

module_name, _, name = os.environ["LATE_STEP"].rpartition(".")
module = pkgutil.resolve_name(f"git_agentsync.{module_name}")
original = getattr(module, name)

def run_late(*arguments):
    clock.time = types.SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() + 1000})
    return original(*arguments)

setattr(module, name, run_late)
main()
"""


@pytest.mark.parametrize(
    ("step", "is_new_project"),
    [
        ("install.remote.choose_ref", False),
        ("install.joining.give_keys", False),
        ("install.joining.activate", False),
        ("state.global_setup.note_projects", True),
    ],
)
@pytest.mark.sample(2)
def test_join_has_one_deadline_and_continues_in_the_background(person, world, step, is_new_project):
    laptop = person.machine("laptop")
    person.set_up(laptop, "init")
    if is_new_project:
        person.project("app")
        expected = []
    else:
        person.set_up(desk := person.machine("desk"), "unlock")
        expected = [sent(person, desk, "app")[1]]
    laptop.git("clone", "--no-checkout", (world.folder / "app.git").as_uri())
    clone = laptop.at(laptop.root / "app")

    assert "background" in clone.run(sys.executable, "-c", LATE_HOOK, "join", env={"LATE_STEP": step}).err
    laptop.wait_for_background()

    assert clone.listed() == expected and len(person.refs()) == 1
    assert standings(laptop) == {"app": "joined"}
