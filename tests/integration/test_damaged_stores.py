"""A synced session whose file lost its conversation is reported until the user restores it."""

import os


def test_an_emptied_log_is_reported_until_it_is_restored(office):
    session = office.start()
    office.tool("sync")
    os.truncate(path := office.sim.path(session), 0)
    for _ in range(2):
        assert path.name in office.tool("sync", status=1).err
    path.unlink()
    office.tool("sync")
    office.tool("import", session)
    assert office.prompts(session) == ["base"]
