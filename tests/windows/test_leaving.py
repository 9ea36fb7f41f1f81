"""Leaving the office without a push: autosync, and uncommitted work."""

import json
import subprocess

import pytest

from tests.support.autosync import until

pytestmark = pytest.mark.windows


def test_work_goes_home_and_comes_back(office, home):
    session = office.start()
    office.commit("unpushed.txt", "committed\r\n")
    office.write("新 file.txt", "untracked\r\n")
    office.tool("sync", "--work")
    home.tool("resume", "--work", "--print")
    assert home.head() == office.head() and (home.root / "新 file.txt").read_bytes() == b"untracked\n"

    home.sim.turn(session, "at home")
    home.write("新 file.txt", "changed\n")
    home.write("aux.c")
    home.tool("sync", "--work")
    taken = office.tool("resume", "--work", "--print")
    assert taken.out.strip() == f"claude --resume {session}" and "aux.c" in taken.err
    assert (office.root / "新 file.txt").read_bytes() == b"changed\r\n"
    assert office.prompts(session) == ["base", "at home"]


def test_autosync_sends_a_turn(office, home):
    office.tool("autosync", "on")
    try:
        session = office.start()
        hooks = json.loads((office.home / ".claude/settings.json").read_text("utf-8"))["hooks"]
        hook = office.popen("sh", "-c", hooks["Stop"][-1]["hooks"][0]["command"], stdin=subprocess.PIPE)
        assert hook.communicate("{}") == ("", "")
        until(lambda: home.git("pull", "--no-edit", "--no-rebase") and session in home.listed())
    finally:
        office.tool("autosync", "off")
