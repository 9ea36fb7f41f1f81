"""Third-party tools that share the repository with us: hook managers, Git LFS, npm, RubyGems and ripgrep."""

import json
import os
import shutil
import sys

import pytest

from tests.real.lab.bench import MODULES
from tests.support.machines import exchange

pytestmark = pytest.mark.real
orders = pytest.mark.parametrize("order", ["before", "after"])


def set_up(world, order, prepare, install):
    office = world.clone("office")
    office.env["PATH"] += os.pathsep + os.path.dirname(shutil.which("node"))
    prepare(office)
    office.git("add", "-A")
    office.commit()
    steps = [lambda: install(office), lambda: office.tool("init", "--commits")]
    for step in steps if order == "before" else steps[::-1]:
        step()
    install(office)  # people run these again, and so do their package managers
    return office


def assert_sessions_travel(world, office):
    session = office.start()
    office.commit()
    office.sim.turn(session, "after the commit")
    office.git("push")
    assert len(office.segments()) == 1 and office.is_clean()
    assert world.join("home").prompts(session) == ["base", "after the commit"]
    office.tool("doctor")


@orders
def test_husky(world, order):
    def prepare(office):
        office.write("package.json", '{"devDependencies": {"husky": "9"}}')
        office.write(".husky/pre-commit", 'echo ran >>"$HOME/ran"\n')

    office = set_up(world, order, prepare, lambda office: office.run("node", MODULES / "husky/bin.js"))
    assert_sessions_travel(world, office)
    assert (office.home / "ran").read_text() == "ran\n"


@orders
def test_pre_commit(world, order):
    hook = {"id": "list", "name": "list", "language": "system", "entry": 'sh -c \'echo "$@" >>"$HOME/ran"\' -'}
    config = json.dumps({"repos": [{"repo": "local", "hooks": [hook]}]})
    office = set_up(
        world,
        order,
        lambda office: office.write(".pre-commit-config.yaml", config),
        lambda office: office.run(sys.executable, "-m", "pre_commit", "install"),
    )
    assert_sessions_travel(world, office)
    (checked,) = (office.home / "ran").read_text().split()
    assert checked.endswith(".txt")
    office.tool("uninstall")
    office.commit()
    assert len((office.home / "ran").read_text().split()) == 2


@orders
def test_pre_commit_can_be_uninstalled(world, order):
    hook = {"id": "no", "name": "no", "language": "fail", "entry": "refused"}
    config = json.dumps({"repos": [{"repo": "local", "hooks": [hook]}]})
    office = set_up(
        world,
        order,
        lambda office: office.write(".pre-commit-config.yaml", config),
        lambda office: office.run(sys.executable, "-m", "pre_commit", "install"),
    )
    office.git("add", office.write("file"))
    office.git("commit", "-m", "work", status=1)
    office.run(sys.executable, "-m", "pre_commit", "uninstall")
    assert_sessions_travel(world, office)


@orders
def test_git_lfs(world, order):
    office = set_up(world, order, lambda office: None, lambda office: office.git("lfs", "install"))
    office.git("lfs", "track", "*.bin")
    office.git("add", ".gitattributes")
    office.commit("large.bin")
    assert_sessions_travel(world, office)
    assert any(path.is_file() for path in (world.remote / "lfs/objects").rglob("*"))


def test_npm_pack_and_a_hidden_file_search(world, office, home):
    office.commit("package.json", '{"name": "app", "version": "1.0.0"}')
    office.start("needle")
    office.tool("export")
    office.commit()
    exchange(office, home)
    for machine in (office, home):
        machine.env["PATH"] += os.pathsep + os.path.dirname(shutil.which("npm"))
        (packed,) = json.loads(machine.run("npm", "pack", "--dry-run", "--json", "--offline").out)
        assert packed["files"] and not any(each["path"].endswith(".jsonl") for each in packed["files"])
        assert "needle" in machine.run("rg", "--hidden", "--no-ignore", "needle", ".").out
        machine.run("rg", "--hidden", "needle", ".", status=1)


def test_gem_build_after_an_export(office):
    fields = 's.name = "app"; s.version = "1"; s.summary = s.author = "x"; s.files = `git ls-files`.split'
    office.commit("app.gemspec", f"Gem::Specification.new {{ |s| {fields} }}")
    office.start("needle")
    office.tool("export", "--push")
    office.run("gem", "build", "app.gemspec", "-o", "../app.gem")
    content = office.run("sh", "-c", "tar xOf ../app.gem data.tar.gz | zcat").out
    assert "AGSYNC" in content and "needle" not in content
