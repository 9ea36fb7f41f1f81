"""`autosync on` changes the work setting only when asked."""

from tests.support.machines import Machine


def test_work_setting_is_kept_until_it_is_cleared(world):
    machine = Machine(world.folder / "office", "app")

    def is_work_sent_after(*arguments):
        machine.tool("autosync", *arguments)
        return "uncommitted work" in machine.tool("autosync").out

    assert is_work_sent_after("on", "--work") and is_work_sent_after("on")
    assert not is_work_sent_after("on", "--no-work") and not is_work_sent_after("on")
    machine.tool("autosync", "on", "--work")
    machine.tool("autosync", "off")
    assert not is_work_sent_after("on")
    machine.tool("autosync", "off", "--no-work", status=2)
