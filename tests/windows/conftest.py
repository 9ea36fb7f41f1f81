"""One office on Windows and one home on Linux for each module, since setting them up under Wine takes a while."""

import pytest

from tests.support.machines import World
from tests.windows.machine import SETTINGS, WindowsMachine


@pytest.fixture(scope="module")
def office():
    assert "WINLAB_INSIDE" in SETTINGS, "run these tests with tests/windows/run"
    machine = WindowsMachine("项目 a/app")
    (machine.home / "server").mkdir()
    machine.world = World(machine.home / "server")
    machine.git("clone", machine.world.remote, ".")
    machine.commit("README")
    machine.tool("init")
    machine.git("push")
    return machine


@pytest.fixture(scope="module")
def home(office, tmp_path_factory):
    office.world.folder = tmp_path_factory.mktemp("linux").resolve()
    return office.world.join("home")
