"""Tell whether a packager or deploy tool could ship readable segments. If so, the files stay sealed on disk."""

import json
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from git_agentsync.core import layout
from git_agentsync.git.command import Git
from git_agentsync.git.objects import ObjectReader
from git_agentsync.sync import ignore_rules
from git_agentsync.util import fs

_OWN_IGNORE_FILES = (".vscodeignore", ".helmignore", ".gcloudignore", ".vercelignore", ".cfignore", ".ebignore")
# Tools that read the working tree and none of our lines, by a file at the top of the project, each with its cure.
_PACKAGERS = {
    "Cargo.toml": 'add `exclude = [".agent_sync"]` to its [package]',
    "*.gemspec": "leave .agent_sync out of its `files`",
    "Chart.yaml": "add the line `.agent_sync` to .helmignore",
    "MANIFEST.in": "add `prune .agent_sync` to it",
    "package.json": 'add "!.agent_sync" to its `files`',
} | dict.fromkeys(_OWN_IGNORE_FILES, "add the line `.agent_sync/**` to it")


def obstacle(git: Git, root: Path) -> str:
    """Return why segments must stay sealed in a working tree, and what would open them; or nothing."""
    return _obstacle(ignore_rules.file_names(git, root), lambda name: fs.read_file(root / name))


def obstacle_in_tree(git: Git, objects: ObjectReader, tree: str) -> str:
    names = git.read_fields("ls-tree", "-r", "-z", "--name-only", "--full-tree", tree)
    return _obstacle(names, lambda name: objects.read(f"{tree}:{name}") or b"")


def _obstacle(names: Collection[str], read: Callable[[str], bytes]) -> str:
    if ".jj" in names:
        return "Jujutsu runs no filters, and would commit them"
    for name, lines in ignore_rules.ignore_lines(names).items():
        if not ignore_rules.has_lines(read(name), lines):
            return f"{name} lacks our lines on this branch; `git agentsync doctor --fix` adds them"
    for name in sorted(name for name in names if "/" not in name):
        for pattern, cure in _PACKAGERS.items():
            if fnmatchcase(name, pattern) and _may_ship_us(name, read(".helmignore" if name == "Chart.yaml" else name)):
                return f"the packager that reads {name} would ship them; to have them readable, {cure}"
    return ""


def _may_ship_us(name: str, content: bytes) -> bool:
    if name == "package.json":
        return _npm_lists_us(content)
    lines = [line.strip() for line in content.splitlines() if not line.lstrip().startswith(b"#")]
    if any(
        layout.SYNC_DIRECTORY.encode() in line and not line.startswith((b"!", b"include", b"graft")) for line in lines
    ):
        return False
    broad = (b"graft .", b"graft *", b"global-include", b"recursive-include .", b"recursive-include *", b"include **")
    return name != "MANIFEST.in" or any(line.startswith(broad) for line in lines)


def _npm_lists_us(content: bytes) -> bool:
    """Tell whether `files` takes in our folder. That list overrides every ignore file."""
    try:
        patterns = [pattern.removeprefix("./").strip("/") for pattern in json.loads(content)["files"]]
    except ValueError, LookupError, TypeError, AttributeError:
        return False
    sample = PurePosixPath(layout.get_segment_path("0" * 32))
    listed = any(
        fnmatchcase(str(path), each.replace("**/", "*") or ".")
        for path in (sample, *sample.parents)
        for each in patterns
    )
    return listed and not any(pattern.startswith(f"!{layout.SYNC_DIRECTORY}") for pattern in patterns)
