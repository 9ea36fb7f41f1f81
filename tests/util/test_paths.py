import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from git_agentsync.util import paths
from git_agentsync.util.paths import Roots, is_same_directory

links = pytest.mark.skipif(os.name == "nt", reason="making links needs a privilege")
NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "app/src").mkdir(parents=True)
    return tmp_path / "app"


def locate(directory, *roots):
    found = Roots(list(map(str, roots))).locate(str(directory))
    return found and (Path(found[0]), "/".join(found[1]))


def test_a_root_holds_itself_and_what_is_below_it_even_if_that_is_gone(root):
    assert locate(root, root) == locate(f"{root}{os.sep}", root) == (root, "")
    assert locate(root / "src/gone/too", root) == (root, "src/gone/too")
    for outside in (root.parent, f"{root}2", root / ".." / "other", "", "src", f"{root}\0"):
        assert locate(outside, root) is None


def test_none_holds_all_and_no_roots_hold_nothing(root):
    assert Roots(None).contains("")
    assert not Roots([]).contains(str(root))


def test_the_innermost_root_wins(root):
    assert (
        locate(root / "src/x", root, root / "src") == locate(root / "src/x", root / "src", root) == (root / "src", "x")
    )


@links
def test_a_link_counts_as_the_folder_that_it_leads_to(root, tmp_path):
    (link := tmp_path / "link").symlink_to(root)
    (inner := tmp_path / "inner").symlink_to("app/src")
    assert locate(link / "src", root) == locate(inner, root) == (root, "src")
    assert locate(root / "src", link) == (link, "src")
    assert is_same_directory(str(link), str(root))
    assert not is_same_directory(str(root), str(inner))


@links
def test_a_link_out_of_a_root_does_not_make_another_project_ours(root, tmp_path):
    (other := tmp_path / "other/src").mkdir(parents=True)
    (root / "vendor").symlink_to(other.parent)
    assert locate(other, root) is None
    assert locate(root / "vendor", root) is None
    assert locate(root / "vendor/src", root) is None


@links
def test_a_dangling_link_leads_to_a_root_that_is_gone(root, tmp_path):
    (link := tmp_path / "link").symlink_to(root)
    (above := tmp_path / "above").symlink_to(tmp_path)
    shutil.rmtree(root)
    assert locate(link / "src", root) == locate(above / "app/src", root) == (root, "src")
    assert locate(root / "src", link) == (link, "src")


@links
def test_a_loop_of_links_ends(root, tmp_path):
    (tmp_path / "one").symlink_to("two")
    (tmp_path / "two").symlink_to("one")
    (root / "self").symlink_to(".")
    assert locate(tmp_path / "one/x", root) is None
    assert locate(root, tmp_path / "one") is None
    assert locate(root / "self/self/src", root) == (root, "src")


def test_a_root_that_is_gone_is_known_in_either_unicode_form(tmp_path):
    for one, other in ((NFC, NFD), (NFD, NFC)):
        assert locate(tmp_path / one / "app/src", tmp_path / other / "app") == (tmp_path / other / "app", "src")


def test_a_root_that_exists_is_known_in_the_other_unicode_form(tmp_path):
    """Claude Code records its folder in NFC, whatever the disk has."""
    (root := tmp_path / NFD / "app").mkdir(parents=True)
    assert locate(tmp_path / NFC / "app/src", root) == (root, "src")


@pytest.mark.parametrize("names", [(NFC, NFD), ("app", "App")])
def test_two_folders_that_differ_only_in_spelling_stay_apart(tmp_path, names):
    for name in names:
        (tmp_path / name).mkdir(exist_ok=True)
    one, other = (str(tmp_path / name) for name in names)
    assert is_same_directory(one, other) == is_same_directory(other, one) == os.path.samefile(one, other)


@pytest.mark.parametrize(("system", "same"), [("linux", False), ("darwin", True)])
def test_the_case_of_a_folder_that_is_gone_counts_as_on_the_systems_usual_disks(tmp_path, monkeypatch, system, same):
    monkeypatch.setattr(paths.sys, "platform", system)
    assert is_same_directory(str(tmp_path / "Gone"), str(tmp_path / "gone")) is same


@pytest.mark.skipif(os.name == "nt", reason="these paths are native there")
def test_paths_of_another_system_are_compared_by_their_spelling():
    roots = Roots(["C:\\dev\\app"])
    assert roots.locate("c:/DEV/app/Src") == ("C:\\dev\\app", ("Src",))
    assert not roots.contains("C:\\dev\\app2")


def test_a_very_deep_directory_is_no_error(root):
    assert locate(str(root) + f"{os.sep}x" * 2000, root) == (root, "/".join("x" * 2000))


def test_a_bind_mount_is_the_same_folder(root, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    (mounted := tmp_path / "mounted").mkdir()
    code = f"from {paths.__name__} import Roots; print(Roots([{str(root)!r}]).locate({str(mounted / 'src')!r}))"
    script = 'mount --bind "$1" "$2" || exit 77; "$3" -c "$4"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", root, mounted, sys.executable, code]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 77:
        pytest.skip("may not mount")
    assert done.stdout.strip() == str((str(root), ("src",)))
