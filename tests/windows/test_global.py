"""The global set-up between Windows and Linux, and pushes that have nothing to do."""

import pytest

from tests.support.machines import Machine, World
from tests.windows.machine import WindowsMachine

pytestmark = pytest.mark.windows
ADDRESS = "forge:app.git"  # both machines' name for the code's remote, which each reaches by another path


def test_a_later_clone_joins_and_its_turns_go_after_idle_pushes(tmp_path):
    desk, laptop = WindowsMachine("代码 a"), Machine(tmp_path.resolve() / "laptop", "code")
    (desk.home / "server").mkdir()
    world = World(desk.home / "server")
    private, author = world.bare("private.git"), Machine(tmp_path / "author", "app")
    author.git("init")
    author.commit("README")
    author.git("push", world.remote, "main")
    for machine, path in ((desk, desk.spell(world.remote).replace("\\", "/")), (laptop, world.remote)):
        machine.git("config", "--global", f"url.{path}.insteadOf", ADDRESS)

    desk.tool("init", "-g", "--remote", private, desk.root)
    desk.git("clone", ADDRESS, "app")
    office = desk.at(desk.root / "app")
    session = office.start("你好")
    assert "sent 1 session" in office.git("push").err
    laptop.tool("unlock", "-g", "--remote", private, laptop.root)
    laptop.git("clone", ADDRESS, "app")
    home = laptop.at(laptop.root / "app")
    assert home.listed() == [session]

    (note,) = desk.home.glob(".agent-sync/clones/*/cache/idle")
    written = [office.git("push") and note.stat().st_mtime_ns for _ in range(4)]
    assert written[-1] == written[-2]  # the last push ended early
    office.sim.turn(session, "more")
    assert "sent 1 session" in office.git("push").err
    home.git("pull")
    assert home.prompts(session) == ["你好", "more"]
