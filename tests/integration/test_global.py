"""One passphrase and one session repository for every repository under some folders."""

import json
import shutil
import socket
import sys

import pytest

from git_agentsync.crypto import kdf
from git_agentsync.util import fs
from git_agentsync.util.lock import hold_lock
from tests.support.machines import PASSPHRASE, Machine

NEW = "walnut tram 雲 ember harbour"
KEYS = "refs/heads/agentsync-keys"


class Person:
    """Someone with a private session repository, who keeps their projects in one folder on each machine."""

    def __init__(self, world):
        self.world, self.private = world, world.bare("private.git")
        self._author = Machine(world.folder / "author", "template")
        self._author.git("init")
        self._author.commit("README")

    def project(self, name):
        """Make a code remote. All come from one template, and so share their first commit."""
        self._author.git("push", remote := self.world.bare(f"{name}.git"), "main")
        return remote

    def machine(self, name):
        return Machine(self.world.folder / name, "my [code] 项目")

    def clone(self, machine, name, *options, folder=None):
        machine.git("clone", *options, (self.world.folder / f"{name}.git").as_uri(), folder or name)
        return machine.at(machine.root / (folder or name))

    def set_up(self, machine, command, **options):
        return machine.at(machine.home).tool(command, "-g", "--remote", self.private, machine.root, **options)

    def refs(self):
        return {ref: oid for ref, oid in self.world.refs(self.private).items() if ref != KEYS}


@pytest.fixture
def person(world):
    return Person(world)


@pytest.fixture
def desk(person):
    machine = person.machine("desk")
    person.set_up(machine, "init")
    return machine


@pytest.fixture
def laptop(person, desk):
    machine = person.machine("laptop")
    person.set_up(machine, "unlock")
    return machine


def sent(person, machine, name):
    """Return a clone of a new project, and a session that it has pushed."""
    person.project(name)
    clone = person.clone(machine, name)
    session = clone.start(f"about {name}")
    clone.git("push")
    return clone, session


def standings(machine):
    return {each["folder"].rpartition("/")[2]: each["standing"] for each in machine.json("status", "-g")["projects"]}


def ref_of(clone):
    return clone.git("config", "agentsync.ref").out.strip()


@pytest.mark.slow
def test_ten_repositories_and_two_machines_with_one_command_on_each(person, world):
    names = [f"app{number}" for number in range(10)]
    remotes = [person.project(name) for name in names]
    before = [world.everything(remote) for remote in remotes]
    desk, laptop = person.machine("desk"), person.machine("laptop")
    clones = [person.clone(desk, name, folder=f"work/{name}") for name in names]
    sessions = [clone.start(f"secret of {name}") for clone, name in zip(clones, names, strict=True)]
    outside = person.clone(desk.at(desk.home), "app0", folder="elsewhere")
    kept_out, config = outside.start(), (outside.root / ".git/config").read_bytes()

    said = person.set_up(desk, "init").out
    assert [name for name in names if f"work/{name}  joined" in said] == names
    for clone in clones:
        clone.git("push")
    early = [person.clone(laptop, name) for name in names[:8]]
    assert "Imported 8 claude-code sessions" in person.set_up(laptop, "unlock").out
    late = [person.clone(laptop, names[8]), person.clone(laptop, names[9], "--depth=1")]
    assert [clone.listed() for clone in early + late] == [[session] for session in sessions]

    laptop.sim.turn(sessions[9], "back")
    assert "Sent 1 session" in laptop.tool("sync", "-g").out
    assert sessions[9] in desk.tool("sync", "-g").out
    assert desk.prompts(sessions[9]) == ["secret of app9", "back"]
    assert len(person.refs()) == 10 and b"secret" not in world.everything(person.private)
    assert [world.everything(remote) for remote in remotes] == before
    assert all(clone.is_clean() for clone in clones + late)
    assert len({(clone.root / ".git/agentsync/projects").read_text() for clone in clones}) == 10
    outside.commit()
    assert (outside.root / ".git/config").read_bytes() == config and not (outside.root / ".git/agentsync").exists()
    assert desk.json("sessions", "-g")[0]["id"] == sessions[9] and outside.states() == {kept_out: "local"}


@pytest.mark.parametrize("command", ["init", "unlock"])
def test_the_passphrase_is_stretched_once(person, command):
    machine = person.machine("laptop")
    if command == "unlock":
        person.set_up(person.machine("desk"), "init")
    for name in "ab":
        person.project(name)
        person.clone(machine, name)
    counting = (
        f"import sys, {kdf.__name__} as kdf; real = kdf.derive_key;"
        "kdf.derive_key = lambda *given: print('stretched') or real(*given);"
        "from git_agentsync.cli.main import main; main()"
    )
    said = machine.run(sys.executable, "-c", counting, command, "-g", "--remote", person.private, ".").out
    assert said.count("stretched") == 1 and said.count("joined") == 2


def test_a_server_that_swaps_two_refs_moves_no_session(person, world, desk):
    (a, in_a), (b, _) = sent(person, desk, "a"), sent(person, desk, "b")
    tips = person.refs()
    world.on_remote("update-ref", ref_of(a), tips[ref_of(b)], remote=person.private)
    world.on_remote("update-ref", ref_of(b), tips[ref_of(a)], remote=person.private)
    a.tool("sync", status=None)
    a.tool("unlock", status=None)
    assert list(a.states()) == [in_a]

    laptop, single = person.machine("laptop"), person.machine("single")
    there = person.clone(laptop, "b")
    assert "another project's sessions" in person.set_up(laptop, "unlock", status=1).err
    alone = person.clone(single, "b")
    assert "another project's sessions" in alone.refused("unlock", "--remote", person.private)
    assert there.listed() == alone.listed() == []


def test_a_repository_with_a_set_up_of_its_own_keeps_it(person, world):
    desk, laptop = person.machine("desk"), person.machine("laptop")
    desk.passphrase = NEW
    modes = {"files": [], "ref": ["--ref"], "locked": ["--ref"], "apart": ["--ref", "--remote", person.private]}
    for name, options in modes.items():
        person.project(name)
        (clone := person.clone(desk, name)).tool("init", *options)
        clone.start()
        clone.git("push")
    desk.at(desk.root / "locked").tool("lock")
    desk.passphrase, before = PASSPHRASE, person.refs()
    person.set_up(desk, "init")
    person.set_up(laptop, "unlock")
    clones = {name: person.clone(laptop, name) for name in modes}
    assert standings(desk) == standings(laptop) == dict.fromkeys(modes, "own") and person.refs() == before
    assert not any((clone.root / ".git/agentsync").exists() for clone in clones.values())
    assert "locked" in clones["ref"].tool("status").out
    clones["ref"].tool("unlock", env={"AGENTSYNC_PASSPHRASE": NEW})
    assert len(clones["ref"].listed()) == 1


@pytest.mark.parametrize("command", ["lock", "uninstall"])
@pytest.mark.sample(1)
def test_a_clone_that_was_taken_out_stays_out_until_it_is_unlocked(person, desk, command):
    clone, first = sent(person, desk, "a")
    clone.tool(command)
    second, before = clone.start(), person.refs()
    clone.commit()
    for step in (["checkout", "-b", "other"], ["push"], ["pull"]):
        clone.git(*step)
    desk.tool("sync", "-g")
    assert "left" in person.set_up(desk, "unlock").out and person.refs() == before
    clone.tool("unlock", env={"AGENTSYNC_PASSPHRASE": None})
    clone.git("push")
    assert clone.states() == {first: "synced", second: "synced"} and clone.json("status")["problems"] == []


def test_git_init_joins_once_there_is_a_remote(person, world, desk, laptop):
    desk.git("init", "new")
    clone = desk.at(desk.root / "new")
    clone.commit()
    session = clone.start()
    assert standings(desk) == {"new": "no_remote"} and "once it has a remote" in clone.tool("status").out
    clone.git("remote", "add", "origin", world.bare("new.git").as_uri())
    assert "sent 1 session" in clone.git("push").err
    laptop.git("init", "new")
    there = laptop.at(laptop.root / "new")
    there.git("remote", "add", "origin", (world.folder / "new.git").as_uri())
    there.git("pull", "origin", "main")
    assert there.listed() == [session]


def test_nested_and_hidden_clones_do_not_join(person, desk):
    clone, _ = sent(person, desk, "a")
    person.project("b")
    nested, hidden = person.clone(clone, "b", folder="vendor/b"), person.clone(desk, "b", folder=".cache/b")
    assert standings(desk) == {"a": "joined"} and not (hidden.root / ".git/agentsync").exists()
    nested.tool("unlock")
    assert standings(desk) == {"a": "joined", "b": "joined"}


def test_the_users_hooks_and_attributes_keep_working(person, desk):
    _, session = sent(person, desk, "a")
    laptop = person.machine("laptop")
    at_home = laptop.at(laptop.home)
    for name in ("post-checkout", "pre-commit"):
        at_home.write(f"hooks/{name}", f'#!/bin/sh\necho {name} >>"$HOME/ran"\n', executable=True)
    person.set_up(laptop, "unlock")
    laptop.git("config", "--global", "core.hooksPath", laptop.home / "hooks")
    laptop.git("config", "--global", "core.attributesFile", at_home.write("attributes", "README eol=crlf\n"))
    laptop.tool("sync", "-g")
    clone = person.clone(laptop, "a")
    clone.commit()
    assert (laptop.home / "ran").read_text().split() == ["post-checkout", "pre-commit"]
    assert clone.listed() == [session] and (clone.root / "README").read_bytes().endswith(b"\r\n")
    at_home.write("attributes", "README later\n")
    assert clone.git("check-attr", "-a", "README").out == "README: later: set\n"


def test_pre_commit_installs_and_a_later_hooks_path_is_kept(person, desk):
    clone, _ = sent(person, desk, "a")
    clone.run(sys.executable, "-m", "pre_commit", "install")
    assert "pre-commit" in (clone.root / ".git/hooks/pre-commit").read_text()
    clone.write(".husky/_/pre-commit", '#!/bin/sh\necho ran >"$HOME/ran"\n', executable=True)
    clone.git("add", ".husky")
    clone.git("commit", "-n", "-m", "husky")
    clone.git("push")
    other = person.clone(desk, "a", folder="again")
    other.git("config", "core.hooksPath", ".husky/_")  # what Husky does at `npm install`
    other.start()
    other.commit()
    assert (desk.home / "ran").exists() and "sent 1 session" in other.git("push").err


def test_a_clone_made_offline_joins_at_the_next_pull(person, world, desk, laptop):
    _, session = sent(person, desk, "a")
    away = person.private.rename(world.folder / "away")
    assert "cannot reach" in laptop.git("clone", (world.folder / "a.git").as_uri()).err
    clone = laptop.at(laptop.root / "a")
    assert "not joined" in clone.tool("status").out and standings(laptop) == {"a": "waiting"}
    away.rename(person.private)
    clone.git("pull")
    assert clone.listed() == [session]


def test_one_run_at_a_time_joins_a_clone(person, world, desk, laptop):
    _, session = sent(person, laptop, "a")
    draft = fs.get_temporary_path(
        desk.home / ".agent-sync/global/agentsync/hooks/join"
    )  # as of a clone made side by side
    draft.touch()
    away = person.private.rename(world.folder / "away")
    clone = person.clone(desk, "a")
    away.rename(person.private)
    clone.git("config", "agentsync.wait", "0.1")
    (lock,) = (desk.home / ".agent-sync/global/joining").iterdir()
    with hold_lock(lock):
        clone.git("pull")
        assert not clone.git("config", "agentsync.ref", status=None).out
    desk.wait_for_background()
    assert clone.listed() == [session] and draft.exists()


def test_a_session_repository_that_never_answers_holds_no_clone_up(person, world, desk):
    person.project("a")
    desk.git("config", "--global", "agentsync.wait", "0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"git://127.0.0.1:{silent.getsockname()[1]}/sessions"
        desk.git("config", "--global", f"url.{url}.insteadOf", person.private)
        assert "in the background" in desk.git("clone", (world.folder / "a.git").as_uri()).err
    desk.wait_for_background()
    assert (desk.root / "a/README").exists() and standings(desk) == {"a": "waiting"}


def test_passwd_covers_every_project_also_those_that_are_not_here(person, desk, laptop):
    (a, in_a), (b, in_b) = sent(person, desk, "a"), sent(person, laptop, "b")
    assert "2 projects" in a.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": NEW}).out
    assert len(list((desk.home / ".agent-sync/clones").iterdir())) == 1
    b.sim.turn(in_b, "later")
    assert "passphrase was changed" in b.tool("sync", status=1).err
    person.project("c")
    assert "passphrase was changed" in laptop.git("clone", (person.world.folder / "c.git").as_uri()).err
    assert "wrong passphrase" in laptop.refused("unlock", "-g")
    laptop.tool("unlock", "-g", env={"AGENTSYNC_PASSPHRASE": NEW})
    laptop.tool("sync", "-g")
    assert standings(laptop) == {"b": "joined", "c": "joined"}

    third = person.machine("third")
    assert "wrong passphrase" in person.set_up(third, "unlock", status=1).err
    assert not (third.home / ".agent-sync/global").exists()
    third.passphrase = NEW
    person.set_up(third, "unlock")
    assert person.clone(third, "a").listed() == [in_a] and person.clone(third, "b").listed() == [in_b]
    assert third.prompts(in_b) == ["about b", "later"]
    assert [each["problems"] for each in third.json("status", "-g")["projects"]] == [[], []]


def test_uninstall_undoes_it(person):
    desk = person.machine("desk")
    person.project("a")
    clone = person.clone(desk, "a")
    config = clone.root / ".git/config"
    before = config.read_text(), clone.git("for-each-ref").out
    person.set_up(desk, "init")
    clone.start()
    clone.git("push")
    shutil.rmtree(sent(person, desk, "deleted")[0].root)
    assert "1 clone" in desk.tool("uninstall", "-g").out
    assert (config.read_text(), clone.git("for-each-ref").out) == before
    assert not [*desk.home.glob(".agent-sync/**/keyring.json"), *desk.home.glob(".agent-sync/global")]
    assert not (person.clone(desk, "a", folder="later").root / ".git/agentsync").exists()
    assert "no global set-up" in desk.refused("uninstall", "-g")


def test_mistakes_are_refused(person, world):
    desk, code = person.machine("desk"), person.project("a")
    clone, before = person.clone(desk, "a"), world.refs(code)
    assert "holds the code" in desk.refused("init", "-g", "--remote", code, ".") and world.refs(code) == before
    assert "init -g" in desk.refused("unlock", "-g", "--remote", person.private, ".")
    assert "--remote URL FOLDER" in desk.refused("init", "-g")
    clone.tool("init", "somewhere", status=2)
    clone.tool("init", "-g", "--commits", status=2)
    desk.git("init", "--object-format=sha256", "modern")
    assert "cannot join" in person.set_up(desk, "init").out
    assert "uninstall -g" in desk.refused("init", "-g", "--remote", world.bare("other.git"), ".")
    assert "uninstall" in clone.refused("init") and "uninstall" in clone.refused("unlock", "--remote", code)


def test_a_project_that_has_moved_is_joined_when_the_user_says_so(person, world, desk, laptop):
    _, session = sent(person, desk, "a")
    (world.folder / "a.git").rename(world.folder / "moved.git")
    assert "--same-project" in laptop.git("clone", (world.folder / "moved.git").as_uri()).err
    clone = laptop.at(laptop.root / "moved")
    assert clone.listed() == []
    clone.tool("uninstall")
    clone.tool("unlock", "--same-project")
    assert clone.listed() == [session] and clone.json("status")["problems"] == []


def test_clones_of_a_template_become_projects_of_their_own(person, world, desk, laptop):
    template, in_template = sent(person, laptop, "template")
    before, made = person.refs()[ref_of(template)], {}
    for name in ("one", "two"):
        clone = person.clone(desk, "template", folder=name)
        clone.git("remote", "set-url", "origin", world.bare(f"{name}.git").as_uri())
        made[name] = clone.start(f"about {name}")
        assert "a project of its own" in clone.git("push").err
        clone.tool("sync")
        assert clone.states() == {made[name]: "synced"}
    assert person.refs()[ref_of(template)] == before
    assert {name: person.clone(laptop, name).listed() for name in made} == {name: [made[name]] for name in made}
    clone.tool("unlock", "--same-project")
    clone.tool("sync")
    assert ref_of(clone) == ref_of(template) and set(clone.states()) == {in_template, made["two"]}


@pytest.mark.parametrize("then", [["export", "memory"], ["unlock", "--same-project"]])
@pytest.mark.sample(1)
def test_a_templates_memory_goes_on_only_when_asked(person, world, desk, laptop, then):
    def memory(clone):
        return clone.sim.folder(str(clone.root)) / "memory/MEMORY.md"

    template, _ = sent(person, laptop, "template")
    memory(template).parent.mkdir()
    memory(template).write_text("of the template\n")
    template.git("push")
    clone = person.clone(desk, "template", folder="new")
    assert memory(clone).exists()
    clone.git("remote", "set-url", "origin", world.bare("new.git").as_uri())
    assert "git agentsync export memory" in clone.git("push").err
    other = person.clone(laptop, "new")
    assert not memory(other).exists()
    memory(clone).write_text("changed\n")
    clone.tool(*then), clone.tool("sync")
    (other := other if then[0] == "export" else template).tool("sync")
    assert "changed" in memory(other).read_text()


@pytest.mark.parametrize("is_same", [True, False])
@pytest.mark.sample(1)
def test_a_new_address_holds_back_a_clone_that_has_sent(person, world, desk, is_same):
    clone, first = sent(person, desk, "a")
    clone.git("remote", "set-url", "origin", world.folder / "a.git")  # another spelling
    clone.tool("sync")
    clone.git("remote", "set-url", "origin", world.bare("b.git").as_uri())
    second, before, ref = clone.start(), person.refs(), ref_of(clone)
    assert "--same-project" in clone.git("push").err and "uninstall" in clone.refused("unlock")
    clone.tool("sync", "--work", status=1)
    assert person.refs() == before and standings(desk) == {"a": "moved"}
    for command in [["unlock", "--same-project"]] if is_same else [["uninstall"], ["unlock"]]:
        clone.tool(*command)
    clone.tool("sync")
    assert (ref_of(clone) == ref) == is_same and clone.states() == {first: "synced", second: "synced"}


def test_lock_and_unlock_send_nothing_to_the_codes_remote(person, world, desk):
    clone, first = sent(person, desk, "a")
    teammate = person.clone(person.machine("teammate"), "a")
    teammate.passphrase = NEW
    teammate.tool("init")
    teammate.git("push")
    clone.git("pull")
    before = world.refs(world.folder / "a.git")
    clone.tool("lock")
    assert "uninstall" in clone.refused("unlock", "--remote", "origin")
    clone.tool("unlock")
    second = clone.start()
    clone.git("push")
    assert standings(desk) == {"a": "joined"} and clone.states() == {first: "synced", second: "synced"}
    clone.git("config", "--unset", "agentsync.remote")
    clone.start()
    assert "the code's remote" in clone.git("push").err and world.refs(world.folder / "a.git") == before


def test_commands_work_from_anywhere(person, desk):
    (a, in_a), (_, in_b) = sent(person, desk, "a"), sent(person, desk, "b")
    loose = desk.sim.start(str(desk.home), "about nothing")
    desk.sim.delete(in_b)
    assert {each["id"] for each in desk.json("search", "-g", "about")} == {in_a, in_b, loose}
    printed = [line.split()[0] for line in desk.tool("sessions", "-g").out.splitlines()[1:]]
    for place in (desk, a):
        assert [place.json("show", short)["session"]["id"] for short in printed] == [loose, in_b, in_a]
        assert f"/b' && claude --resume {in_b}" in place.tool("resume", in_b[:8], "--print").out
        assert f"claude --resume {loose}" in place.tool("resume", loose[:8], "--print").out
    assert "sessions -g" in desk.refused("show", "ffff-none")
    a.sim.turn(in_a, "more")
    assert "1 unsent" in desk.tool("status", "-g").out


@pytest.mark.parametrize("way", ["its own set-up", "the global set-up"])
@pytest.mark.sample(1)
def test_a_throwaway_machine(person, world, way):
    """The recipe in docs/global.md: an empty home, with no git identity and an agent that has never run."""
    if way == "its own set-up":
        first, options, url = world.first(), [], world.remote.as_uri()
    else:
        person.set_up(desk := person.machine("desk"), "init")
        url, options = person.project("a").as_uri(), ["--remote", person.private]
        first = person.clone(desk, "a")
    session = first.start()
    first.git("push")
    box = Machine(world.folder / "box", "../workspace")
    box.root = box.root.resolve()
    shutil.rmtree(box.home)
    box.home.mkdir()
    program = box.at(world.folder).write("bin/claude", "#!/bin/sh\n", executable=True)
    box.env["PATH"] += f":{program.parent}"
    box.git("clone", "--depth=1", url, ".")
    box.tool("unlock", *options)
    assert box.listed() == [session]
    box.sim.turn(session, "in the box")
    box.tool("sync", env={"AGENTSYNC_PASSPHRASE": None})
    first.git("pull")
    assert first.prompts(session) == ["base", "in the box"]
    if options:
        assert "passwd -g" in box.refused("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": NEW})
        assert json.loads((box.state / "keyring.json").read_text()) == json.loads(
            (first.state / "keyring.json").read_text()
        )
