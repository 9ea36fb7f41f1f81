"""Real agents show why turns are not being sent, and the notice does not reach another machine's model."""

from urllib.request import urlopen

import pytest

from git_agentsync.adapters.common.notices import NOTICE_PREFIX
from tests.real.lab.drivers import claude_code, codex, opencode
from tests.real.test_autosync import home, office, turn_on  # noqa: F401
from tests.real.test_round_trip import replies
from tests.support.autosync import stop, until

pytestmark = pytest.mark.real
NEW_PASSPHRASE = "walrus 川 tundra pepper"
CAUSE = "the passphrase was changed"


def retire_key(office, home):  # noqa: F811
    """Change the passphrase at home, and wait until the office's worker has detected it."""
    home.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": NEW_PASSPHRASE})
    home.git("push")
    office.git("pull")
    office.run("sh", office.home / ".agent-sync/autosync/agentsync-hook", "claude-code", "turn")
    until((office.state / "stalled").exists)


@pytest.mark.parametrize("name", ["claude-code", "codex", "copilot-cli", "gemini-cli", "qwen-code"])
def test_the_model_is_told_once_and_only_on_this_machine(office, home, name):  # noqa: F811
    there, here = office.real[name], home.real[name]
    session = there.chat("first")
    turn_on(office)
    retire_key(office, home)
    for prompt in ("second", "third"):
        there.chat(prompt, session)
        assert there.saw.count(CAUSE) == 1
    stop(office)
    office.passphrase = NEW_PASSPHRASE
    office.tool("unlock")
    office.tool("sync")
    home.tool("sync")
    here.chat("probe", session)
    assert replies(here) == ["first", "second", "third"] and NOTICE_PREFIX not in here.saw
    home.tool("sync")
    office.tool("sync")
    there.chat("last", session)
    assert replies(there) == ["first", "second", "third", "probe"]


def test_an_open_claude_code_displays_the_notice(office, home):  # noqa: F811
    there = office.real["claude-code"]
    session = there.chat("first")
    office.tool("autosync", "on")
    with there.bench("second") as bench, claude_code.terminal(bench, "--resume", session) as screen:
        screen.wait_for("first")
        retire_key(office, home)
        screen.enter(bench.prompt)
        assert "unlock" in screen.wait_for("passphrase")


def test_an_open_codex_passes_the_notice_to_its_user_interface(office, home):  # noqa: F811
    there = office.real["codex"]
    session = there.chat("first")
    turn_on(office)
    with there.bench("second") as bench, codex.app_server(bench) as call:
        call("thread/resume", threadId=session)
        retire_key(office, home)
        call("turn/start", threadId=session, input=[{"type": "text", "text": bench.prompt}])
        line = next(line for line in call.process.stdout if CAUSE in line or '"turn/completed"' in line)
    assert '"hook/completed"' in line and '"warning"' in line


def test_an_open_opencode_is_asked_for_a_toast(office, home):  # noqa: F811
    there = office.real["opencode"]
    session = there.chat("first")
    turn_on(office)
    with there.bench("second") as bench, opencode.serving(bench) as server:
        retire_key(office, home)
        with urlopen(f"{server.url}/event", timeout=60) as events:
            server.chat(bench.prompt, session)
            assert CAUSE.encode() in next(line for line in events if b"tui.toast.show" in line)


@pytest.mark.parametrize("name", ["copilot-cli", "gemini-cli", "pi"])
def test_an_open_terminal_displays_the_notice(office, home, name):  # noqa: F811
    there = office.real[name]
    session = there.chat("first")
    office.tool("autosync", "on")
    with there.bench("second") as bench, there.driver.terminal(bench, session) as press:
        retire_key(office, home)
        press("")  # the agent blocks while its output is not read
        press("second", "second")
        assert "agentsync" in press("\r", "passphrase")
