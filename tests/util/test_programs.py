import os
import shutil
from pathlib import Path

import pytest

from git_agentsync.util.programs import exclude_current_directory, find_program


def install(folder):
    path = Path(folder, "tool.exe" if os.name == "nt" else "tool")
    path.parent.mkdir(exist_ok=True)
    path.touch(0o755)
    return str(path)


def search(*entries):
    return find_program("tool", {"PATH": os.pathsep.join(map(str, entries))})


@pytest.mark.parametrize("entry", ["", ".", "bin", os.path.join(".", "bin"), '"."', "~"])
def test_a_relative_entry_finds_nothing(tmp_path, monkeypatch, entry):
    for folder in (".", "bin", "~"):
        install(folder)
    assert search(entry) is None
    assert search(entry, tmp_path) is None
    assert install(tmp_path) == search(entry, tmp_path)

    monkeypatch.setenv("NODEFAULTCURRENTDIRECTORYINEXEPATH", "")
    monkeypatch.setenv("PATH", os.pathsep.join([entry, str(tmp_path)]))
    exclude_current_directory()
    assert os.environ["PATH"] == str(tmp_path)
    monkeypatch.setenv("PATH", entry)
    exclude_current_directory()
    assert shutil.which("tool") is None


def test_the_first_entry_that_has_it_wins(tmp_path):
    first, _ = install(tmp_path / "b"), install(tmp_path / "c")
    assert search(tmp_path / "missing", f'"{tmp_path / "b"}"', tmp_path / "c") == first


@pytest.mark.skipif(os.name == "nt", reason="POSIX modes and links")
def test_what_cannot_be_run_is_passed_over(tmp_path):
    os.chmod(install(tmp_path / "plain"), 0o644)
    (tmp_path / "folder/tool").mkdir(parents=True)
    for name, target in (("dangling", "gone"), ("loop", "tool"), ("link", install(tmp_path / "real"))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tool").symlink_to(target)
    assert search(*(tmp_path / name for name in ("plain", "folder", "dangling", "loop", "link"))) == str(
        tmp_path / "link/tool"
    )


def test_without_a_path_the_systems_folders_are_searched_and_not_the_current_one():
    install(".")
    assert find_program("tool", {}) is None
