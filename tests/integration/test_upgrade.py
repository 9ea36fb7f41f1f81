"""Clones that release 1.0 set up go on working when its package is replaced. `tests/format/released` has them."""

import json
import sys

import pytest

from git_agentsync.core import layout
from tests.support import released
from tests.support.machines import World
from tests.support.released import AGENTS, MODES

pytestmark = [pytest.mark.git, pytest.mark.skipif(sys.platform != "linux", reason="the clones were made on Linux")]
NOTICE = "commits no longer get them unasked"
FIRST_STEPS = {
    "commit": lambda office: office.commit(),
    "push": lambda office: office.git("push", "origin", "HEAD:topic"),
    "pull": lambda office: office.git("pull"),
    "show": lambda office: office.git("log", "--all", "-p"),
    "checkout": lambda office: (office.git("checkout", "before-init"), office.git("checkout", "main")),
    "worktree": lambda office: office.at(office.home / "side").commit(),
    "command": lambda office: office.tool("status"),
}


class Released(World):
    """The remotes, the office and a locked clone. A machine that has not upgraded has pushed since their last pull."""

    def __init__(self, mode, folder):
        self.mode, self.folder, self.remote = mode, folder / mode, folder / mode / "remote.git"
        self.office, self.locked, self.ids = released.unpack(mode, folder)
        self.unlock = ["--remote", self.folder / "private.git"] if mode == "separate" else []

    def segments(self):
        """Return the paths of the segments on any ref of the remotes."""
        tips = [(remote, tip) for remote in self.folder.glob("*.git") for tip in self.refs(remote).values()]
        trees = (self.on_remote("ls-tree", "-r", "--name-only", tip, layout.SESSIONS, remote=at) for at, tip in tips)
        return {path for tree in trees for path in tree.split()}

    def newcomer(self):
        machine = released.with_agents(self.clone("new"))
        machine.tool("unlock", *self.unlock)
        return machine

    def prompts(self, machine):
        """Return the prompts of each session that an agent lists in the checkout, by what the session is there for."""
        kinds = {id: kind for kind, id in self.ids.items()}
        listed = [(sim, id) for sim in machine.sims.values() for id in sim.listed(str(machine.root))]
        return {kinds[id]: [text for text in sim.model_sees(id) if not text.startswith("re: ")] for sim, id in listed}

    def shared_prompts(self):
        return (
            {f"undoable {agent}": ["base", "second"] for agent in AGENTS}
            | {f"moving {agent}": ["base", "later"] for agent in AGENTS}
            | {"unsent": ["base", "second"], "aliased": ["base", "second"]}
            | ({"in a commit only": ["base"]} if self.mode == "commits" else {})
        )


@pytest.fixture
def mode():
    return "commits"


@pytest.fixture
def old(mode):
    with released.create_output_directory() as directory:
        yield Released(mode, directory)


def work(machine):
    """Pull, commit and push, and return what git said."""
    return machine.git("pull", "--no-rebase", "--no-edit").said + machine.commit().said + machine.git("push").said


def keys_in(machine):
    return [path for path in machine.root.rglob("*") if path.name in ("keyring.json", "retired.json")]


@pytest.mark.parametrize(
    ("mode", "first"),
    [*(("commits", first) for first in FIRST_STEPS), ("ref", "pull"), ("ref", "push"), ("separate", "pull")],
)
@pytest.mark.sample(2)
def test_plain_git_goes_on_working_whatever_comes_first(old, mode, first):
    office, before = old.office, old.segments()
    retired = (office.root / ".git/agentsync/retired.json").read_bytes()
    done = FIRST_STEPS[first](office)
    said = "".join(each.said for each in (done if isinstance(done, tuple) else [done]))
    said += work(office) + work(office) + office.git("log", "--all", "-p").said

    assert "echo base" not in said and "agentsync: warning" not in said and "agentsync: error" not in said
    assert said.count(NOTICE) == (mode == "commits")
    assert keys_in(office) == [] and json.loads((office.state / "retired.json").read_bytes()) == json.loads(retired)
    assert office.is_clean() and office.at(office.home / "side").is_clean()
    assert office.git("show", "--format=", "--name-only").out.count("\n") == 1
    stays = {"rolled back": ["base"], "ignored": ["base"], "forgotten": ["base", "second"]}
    assert old.prompts(office) == old.shared_prompts() | stays
    assert len(old.segments() - before) == 2  # the unsent turn, and the worktree's session
    assert "Nothing is waiting" in office.tool("status").out

    log = office.home / "hooks.log"
    log.unlink()
    work(office)
    assert log.read_text().split() == ["pre-commit", "pre-push"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sample(1)
def test_a_locked_clone_stays_locked_and_then_gets_what_the_upgraded_one_sent(old, mode):
    locked = old.locked
    work(old.office)
    before = old.prompts(locked)
    assert "agentsync:" not in work(locked) and locked.is_clean()
    assert old.prompts(locked) == before and locked.json("status") == {"locked": True}

    said = locked.tool("unlock").said + work(locked) + work(locked)
    assert said.count(NOTICE) == (mode == "commits") and keys_in(locked) == []
    others = {"rolled back": ["base", "second"], "in the worktree": ["base"]}
    assert old.prompts(locked) == old.shared_prompts() | others | {f"deleted {agent}": ["base"] for agent in AGENTS}


def test_imports_of_the_release_roll_back_and_its_alias_is_known(old):
    office = old.office
    work(office)
    for agent in AGENTS:
        office.tool("rollback", "-y", old.ids[f"undoable {agent}"])
    memory = office.sim.folder(office.root) / "memory/MEMORY.md"
    assert memory.read_text() == "remember this\n"
    office.tool("rollback", "-y", "memory")
    work(office)
    prompts = old.prompts(office)
    assert [prompts[f"undoable {agent}"] for agent in AGENTS] == [["base"]] * len(AGENTS) and not memory.exists()

    listed = set(office.listed())
    office.tool("import", "first")
    (snapshot,) = set(office.listed()) - listed
    assert office.prompts(snapshot) == ["base"]


def test_the_files_can_be_taken_out_of_the_branch_as_told(old):
    office = old.office
    assert "`git rm -r .agent_sync/sessions`" in work(office)
    office.git("rm", "-r", ".agent_sync/sessions")
    office.git("commit", "-m", "Take the sessions out")
    work(office)
    assert office.segments() == [] and office.is_clean() and not list(office.root.rglob("*.jsonl"))
    assert old.prompts(old.newcomer()).items() >= old.shared_prompts().items()


def test_the_files_can_be_kept_coming_as_told(old):
    office = old.office
    assert "`git agentsync init --commits`" in work(office)
    office.tool("init", "--commits")
    office.sim.turn(old.ids["unsent"], "third")
    office.commit()
    office.git("push", "--no-verify")
    assert office.is_clean() and old.prompts(old.newcomer())["unsent"] == ["base", "second", "third"]


def test_a_checkout_that_moved_before_the_upgrade_brings_its_sessions_along(old):
    office = old.office
    office.root = office.root.rename(office.home / "moved")
    office.git("worktree", "repair")
    work(office)
    prompts = old.prompts(office)
    assert prompts.items() >= old.shared_prompts().items() and not any(kind.startswith("deleted") for kind in prompts)


def test_an_upgrade_that_was_killed_after_it_switched_the_hooks_is_finished(old):
    office = old.office
    state = office.root / ".git/agentsync"
    left = {name: (state / name).read_bytes() for name in ("keyring.json", "retired.json", "cutoff")}
    office.tool("sessions")
    for name, data in left.items():
        (state / name).write_bytes(data)
    work(office)
    assert keys_in(office) == [] and old.prompts(office).items() >= old.shared_prompts().items()
