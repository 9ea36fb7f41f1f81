"""Our hooks beside other people's, and when things around them are broken."""

import os
import shutil
import sys

import pytest

from git_agentsync.core import layout
from tests.support.machines import BARE_PATH, GIT, GIT_VERSION, exchange

RECORDING = '#!/bin/sh\necho "$(basename "$0") $1 $(cat | wc -l | tr -d " ")" >>"$HOME/ran"\n'


@pytest.fixture
def init_options():
    return ["--commits"]


def ran(machine):
    return (machine.home / "ran").read_text().splitlines()


@pytest.mark.parametrize("folder", [".git/hooks", ".githooks"])
def test_existing_hooks_keep_running_and_come_back(world, folder):
    office = world.clone("office")
    for name in ("pre-commit", "commit-msg", "pre-push"):
        office.write(f"{folder}/{name}", RECORDING, executable=True)
    if folder == ".githooks":
        office.git("config", "core.hooksPath", folder)
        office.git("add", folder)
    office.commit()
    config = (office.root / ".git/config").read_text()
    for _ in range(2):
        office.tool("init", "--commits")
    (office.home / "ran").unlink()
    session = office.start()
    office.commit()
    office.git("push", "origin", "main", "-u")
    office.tool("doctor")
    assert ran(office) == ["pre-commit  0", "commit-msg .git/COMMIT_EDITMSG 0", "pre-push origin 1"]
    assert len(office.segments()) == 1 and office.is_clean() and world.join("home").listed() == [session]
    office.tool("uninstall")
    assert (office.root / folder / "pre-push").read_text() == RECORDING and office.is_clean()
    assert "agentsync" not in (office.root / ".git/config").read_text() + config
    hooks = [path for path in (office.root / ".git/hooks").iterdir() if path.suffix != ".sample"]
    assert not any(b"agentsync" in path.read_bytes() for path in hooks)


def test_a_failing_hook_of_the_users_still_stops_the_commit(world):
    office = world.clone("office")
    office.write(".git/hooks/pre-commit", "#!/bin/sh\nexit 1\n", executable=True)
    office.tool("init", "--commits")
    office.start()
    office.git("add", office.write("file"))
    office.git("commit", "-m", "work", status=1)
    assert not list(office.root.glob(f"{layout.SESSIONS}/*/*"))
    office.git("reset", "file")
    assert office.git("status", "--porcelain").out == "?? file\n"


def test_a_hooks_path_that_is_set_later(office, home, session):
    office.write(".git/elsewhere/pre-push", RECORDING, executable=True)
    office.git("config", "core.hooksPath", ".git/elsewhere")
    if GIT_VERSION < (2, 54):
        assert "do not fire" in office.tool("doctor", status=1).out
        assert "repaired" in office.tool("status").err
    office.git("config", "core.hooksPath", ".git/elsewhere")
    moved = office.at(office.root.rename(office.home / "moved"))
    own = moved.start()
    moved.commit()
    exchange(moved, home)
    assert own in home.listed() and ran(office) == ["pre-push origin 1"]


def test_a_graphical_client_with_a_bare_path(office, home):
    for machine in (office, home):
        machine.env |= {"PATH": BARE_PATH, "AGENTSYNC_PASSPHRASE": None, "LC_ALL": "C", "PYTHONHOME": "/nowhere"}
    office.write("git_agentsync/__init__.py", "raise SystemExit('the project shadowed the tool')")
    session = office.start()
    office.commit()
    exchange(office, home)
    assert home.listed() == [session]


@pytest.mark.skipif(sys.platform == "win32", reason="runs sh")
def test_the_tool_was_deleted(office, session):
    for path in [*office.segments(), "README"]:
        os.utime(office.root / path, (1e9, 1e9))
    office.git("update-index", "--really-refresh")  # git runs the filter on files as young as the index
    path_with_tool = office.env["PATH"]
    without_the_tool(office)
    office.commit()
    said = office.git("push", status=1).err
    assert "doctor --fix" in said and "hooks/remove" in said and "could not be checked" in said
    office.tool("doctor", "--fix", env={"PATH": path_with_tool})
    office.git("push")

    without_the_tool(office)
    office.run("/bin/sh", ".git/agentsync/hooks/remove")
    assert "agentsync" not in office.commit().said + office.git("push").said and office.is_clean()
    assert all(layout.is_encrypted((office.root / path).read_bytes()) for path in office.segments())


def test_our_own_trouble_fails_no_git_command(office, home, session):
    (office.home / ".agent-sync/config.json").write_text("{not json")
    office.sim.turn(session, "more")
    assert "config.json" in office.commit().err
    office.git("push")
    (home.state / "cache/catalog.db").write_bytes(b"damaged" * 1000)
    home.git("pull")
    (office.home / ".agent-sync/config.json").unlink()
    exchange(office, home)
    assert home.prompts(session) == ["base", "more"] and office.json("status")["problems"] == []


def test_doctor_finds_and_fixes(office, session):
    assert {each["result"] for each in office.json("doctor")} == {"ok"}
    office.git("config", "--remove-section", "filter.agentsync")
    shutil.rmtree(office.root / ".git/agentsync/hooks")
    office.write("Dockerfile")
    office.git("add", "Dockerfile", office.write(".agent_sync/notes.txt", "private notes"))
    found = office.tool("doctor", status=1).out
    for finding in ("filter.agentsync.process", "would not encrypt", "do not fire", "notes.txt", ".dockerignore"):
        assert finding in found
    office.tool("doctor", "--fix")
    office.tool("doctor")
    office.write("Cargo.toml", "[package]\n")
    assert "readable segments are not guarded" in office.tool("doctor", status=1).out
    office.tool("doctor", "--fix")
    assert "stay sealed on disk" in office.tool("doctor").out


@pytest.mark.parametrize("folder", [".git/hooks", ".githooks"])
def test_the_users_pre_commit_hook_never_meets_a_segment(office, folder):
    office.write(f"{folder}/pre-commit", "#!/bin/sh\n! git diff --cached | grep -q agent_sync\n", executable=True)
    if folder == ".githooks":
        office.git("config", "core.hooksPath", folder)
    if GIT_VERSION < (2, 54):
        office.tool("status")
    for _ in range(2):
        office.start()
        office.commit()
    assert len(office.segments()) == 2


def test_git_works_on_if_our_folder_is_deleted(office):
    shutil.rmtree(office.root / ".git/agentsync")
    assert "agentsync" not in office.git("switch", "-c", "topic").said + office.commit().said + office.git("push").said


@pytest.mark.skipif(sys.platform == "win32", reason="shebang lines and symlinks")
@pytest.mark.parametrize("kind", ["reads its name", "reads a file beside it", "relative link"])
def test_a_hook_that_depends_on_where_it_is_keeps_checking(world, kind):
    office = world.clone("office")
    if kind == "relative link":
        office.write("scripts/check", "#!/bin/sh\nexit 1\n", executable=True)
        (office.root / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    else:
        test = "me.name == 'pre-commit'" if kind == "reads its name" else "me.with_name('rules').exists()"
        script = f"#!{sys.executable}\nimport pathlib, sys\nme = pathlib.Path(sys.argv[0])\nsys.exit({test})\n"
        office.write(".git/hooks/pre-commit", script, executable=True)
    before = sorted(os.listdir(office.root / ".git/hooks"))
    office.tool("init", "--ref")
    office.write(".git/hooks/rules")
    office.git("commit", "--allow-empty", "-m", "work", status=1)
    office.tool("uninstall")
    office.git("commit", "--allow-empty", "-m", "work", status=1)
    assert sorted(os.listdir(office.root / ".git/hooks")) == sorted([*before, "rules"])
    assert not (office.root / ".git/hooks.before-agentsync").exists()


def without_the_tool(machine):
    machine.env["PATH"] = BARE_PATH
    (machine.home / ".agent-sync/tool").unlink(missing_ok=True)
    tool = machine.root / ".git/agentsync/tool"
    tool.write_text("/gone/python\n" + tool.read_text().split("\n", 1)[1])


@pytest.mark.parametrize("init_options", [[]])
def test_git_works_with_one_line_where_the_tool_cannot_run(office, home, session):
    without_the_tool(home)
    office.sim.turn(session, "large", output=os.urandom(100_000).hex())
    office.tool("export", "--push")
    assert home.git("pull").err.count("agentsync:") == 1
    assert all(layout.is_encrypted((home.root / path).read_bytes()) for path in home.segments()) and home.is_clean()
    assert "agentsync" not in home.commit().said and home.git("push").err.count("agentsync:") == 1
    assert "do not sync here" in home.git("add", home.write(".agent_sync/notes.md"), status=128).err


@pytest.mark.skipif(sys.platform == "win32", reason="a shell script stands in for the program")
@pytest.mark.parametrize("init_options", [[]])
def test_git_works_with_one_line_where_git_is_too_old(office, home, session):
    old = f"""#!/bin/sh
        case $* in *--batch-command*) exit 129 ;; *version) echo git version 2.34.1; exit ;; esac
        exec {GIT} "$@"
    """
    folder = home.write("../old/git", old, executable=True).parent.resolve()
    (folder / "git-receive-pack").symlink_to(os.path.join(os.path.dirname(GIT), "git-receive-pack"))
    home.env["GIT_EXEC_PATH"] = str(folder)
    office.sim.turn(session, "more")
    office.tool("export", "--push")
    assert home.git("pull").err.count("older than 2.39") == 1 and home.is_clean()
    assert "agentsync" not in home.commit().said and home.git("push").err.count("agentsync:") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="a shell script stands in for the program")
def test_no_program_is_taken_from_the_project(office, home, session):
    for name in ("git", "grep", "find", "date"):
        office.write(name, '#!/bin/sh\ntouch "$HOME/taken"\nexit 1\n', executable=True)
    office.env["PATH"] = f".::{office.env['PATH']}"
    office.sim.turn(session, "more")
    office.commit()
    office.run(sys.executable, "-m", "git_agentsync", "sync")
    office.git("push")
    assert not (office.home / "taken").exists()


@pytest.mark.skipif(GIT_VERSION < (2, 54) or not os.path.exists("/usr/bin/git"), reason="needs an old git too")
@pytest.mark.parametrize("hooks_path", [False, True])
def test_a_client_with_an_older_git_meets_the_push_guard(office, session, hooks_path):
    if hooks_path:
        office.git("config", "core.hooksPath", ".githooks")
        office.tool("status")
    office.commit("chat.txt", (office.root / office.segments()[0]).read_text(encoding="utf-8"), "--no-verify")
    for git in ("/usr/bin/git", "git"):
        assert office.run(git, "push", status=1, env={"PATH": "/usr/bin:/bin"}).err.count("unencrypted") == 1
