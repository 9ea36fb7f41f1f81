"""What is done differently on Windows, with that system's answers played by the test."""

import errno
import os
import sys
from pathlib import Path

import click
import pytest

from git_agentsync.adapters.common.transaction import Change
from git_agentsync.cli import output, prompts
from git_agentsync.errors import AgentsyncError, ConcurrentWrite
from git_agentsync.state.report import as_error
from git_agentsync.util import fs, windows
from git_agentsync.util.paths import apply_drive_mapping


@pytest.fixture(autouse=True)
def on_windows(monkeypatch):
    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    monkeypatch.setattr(windows, "_RETRY_DELAYS", (0, 0, 0))


@pytest.fixture
def hold(monkeypatch):
    """Have another program keep a file from being replaced so many times, and do something each time."""

    def hold(held, times, meanwhile=lambda: None, replace=Path.replace):
        left = iter(range(times))

        def refuse(draft, target):
            if target == held and next(left, None) is not None:
                meanwhile()
                raise PermissionError(errno.EACCES, "Access is denied", str(draft), None, str(target))
            return replace(draft, target)

        monkeypatch.setattr(Path, "replace", refuse)

    return hold


@pytest.fixture
def main(tmp_path):
    fs.write_file(tmp_path / "store/main", b"old\n")
    return tmp_path / "store/main"


def imported(main, how=Change.write):
    with Change(main.parent.with_name("journal")) as change:
        how(change, main).write(b"new\n")
        change.write(main.with_name("side")).write(b"new\n")
        change.commit()


def test_a_scanner_is_waited_for(main, hold):
    hold(main, 3)
    imported(main)
    assert main.read_bytes() == b"new\n"
    hold(main, 3)
    fs.write_file(main, b"newer\n")
    assert main.read_bytes() == b"newer\n"


def test_a_reader_does_not_hold_up_an_append(main, hold):
    hold(main, 99)
    imported(main, Change.append)
    assert main.read_bytes() == b"old\nnew\n"


def test_a_file_that_stays_open_is_named_and_nothing_changes(main, hold):
    hold(main, 99)
    with pytest.raises(PermissionError) as raised:
        imported(main)
    error = as_error(raised.value)
    assert error.cause == f"Access is denied: {main}" and "another program has it open" in error.hint
    assert list(main.parent.iterdir()) == [main] and main.read_bytes() == b"old\n"
    assert not main.parent.with_name("journal").exists()


def test_what_the_holder_wrote_meanwhile_is_kept(main, hold):
    hold(main, 1, lambda: main.write_bytes(b"old\nturn\n"))
    with pytest.raises(ConcurrentWrite):
        imported(main)
    assert list(main.parent.iterdir()) == [main] and main.read_bytes() == b"old\nturn\n"


@pytest.mark.parametrize(("length", "hint"), [(260, "LongPathsEnabled"), (100, "free space")])
def test_a_path_that_is_too_long_is_explained(length, hint):
    assert hint in as_error(OSError(errno.ENOENT, "No such file", "x" * length)).hint


def test_an_invalid_argument_without_a_file_is_a_broken_pipe():
    assert windows.is_broken_pipe(OSError(errno.EINVAL, "Invalid argument"))
    assert not windows.is_broken_pipe(OSError(errno.EINVAL, "Invalid argument", "why?.md"))
    assert not windows.is_broken_pipe(OSError(errno.ENOSPC, "No space"))


def test_a_line_to_paste_suits_the_shell(monkeypatch):
    command = ["claude", "--resume", "1-a"], {"STORE": "D:\\$x"}, "C:\\it's [1]"
    assert output.command_line(*command) == (
        "cd -LiteralPath 'C:\\it''s [1]' -ErrorAction Stop; $env:STORE = 'D:\\$x'; claude --resume 1-a"
    )
    monkeypatch.setenv("SHELL", "bash")
    assert output.command_line(*command) == "cd 'C:\\it'\"'\"'s [1]' && STORE='D:\\$x' claude --resume 1-a"


def test_git_bash_without_a_console_is_told_of_winpty(monkeypatch):
    monkeypatch.setenv("TERM_PROGRAM", "mintty")
    with pytest.raises(AgentsyncError) as raised:
        next(prompts.passphrase_attempts())
    assert "winpty" in raised.value.hint


@pytest.mark.git
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_the_pager_is_gits_and_reads_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_PAGER", f"test -p /dev/stdin && cat >'{tmp_path}/paged'")
    stdout, ends = os.dup(1), os.openpty()
    os.dup2(ends[1], 1)
    try:
        with click.Context(click.Command("show")):
            output.page(["你好\n", "again\n"])
    finally:
        os.dup2(stdout, 1)
        for each in (stdout, *ends):
            os.close(each)
    assert (tmp_path / "paged").read_text("utf-8") == "你好\nagain\n"


@pytest.mark.parametrize(
    ("folder", "examples", "spelled"),
    [
        ("C:\\dev\\app", ["C:\\dev\\app", "X:\\app\\src"], "X:\\app"),
        ("C:\\dev\\app", ["", "C:\\dev\\app", "N:\\app"], "C:\\dev\\app"),
        ("C:\\dev", ["X:/"], "X:\\"),
        ("\\\\server\\share\\app", ["X:/", "N:/"], "N:\\app"),
    ],
)
def test_a_folder_is_spelled_by_the_drive_that_leads_to_it(monkeypatch, folder, examples, spelled):
    drives = {"X:\\": "C:\\dev", "N:\\": "\\\\server\\share\\"}
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", lambda path: drives.get(path, path))
        assert apply_drive_mapping(folder, examples) == spelled
