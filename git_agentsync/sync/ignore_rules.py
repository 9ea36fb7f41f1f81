"""Our lines in attribute and ignore files, which keep readable segments out of commits, archives and packages."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from git_agentsync.core import layout
from git_agentsync.git.command import Git
from git_agentsync.util import fs, shipped

_COMMENT = b"# git agentsync: readable here, so keep it out of packages and images"
_IGNORE = [_COMMENT, b"**/.agent_sync/sessions/**/*.jsonl"]
_LEAVE_OUT = [_COMMENT, b"**/.agent_sync"]
_COMMITS = b"# git agentsync: commits carry the sessions of key "
_DOCKER = re.compile(r"(^|[/.])(Dockerfile|Containerfile)|(^|/)(docker-)?compose\.ya?ml$|^\.dockerignore$")


def attributes() -> list[bytes]:
    return shipped.ATTRIBUTES.read_bytes().splitlines()


def private_rules() -> dict[str, list[bytes]]:
    """Return our lines by path in the git directory. They hold on every branch, also on one from before `init`."""
    return {"info/attributes": attributes(), "info/exclude": _IGNORE}


def ignore_lines(names: Collection[str]) -> dict[str, list[bytes]]:
    """Return our lines by path, for a project with these files.

    Docker reads no `.gitignore`, and npm reads none where there is an `.npmignore`.
    """
    files = {name for name in names if name in (".npmignore", ".containerignore") or name.endswith("file.dockerignore")}
    if any(map(_DOCKER.search, names)):
        files.add(".dockerignore")
    return {".gitignore": _IGNORE} | dict.fromkeys(sorted(files), _LEAVE_OUT)


def project_rules(git: Git, root: Path) -> dict[str, list[bytes]]:
    """Return our lines by path in a working tree. A link stays a link: its lines go where it leads in the project."""
    by_file: dict[str, list[bytes]] = {}
    for name, lines in ({".gitattributes": attributes()} | ignore_lines(file_names(git, root))).items():
        if (path := (root / name).resolve()).is_relative_to(root):
            name = path.relative_to(root).as_posix()
            by_file[name] = [*dict.fromkeys([*by_file.get(name, ()), *lines])]
    return by_file


def file_names(git: Git, root: Path) -> set[str]:
    """Return the tracked files, and all names at the top of the working tree."""
    return {*git.read_fields("ls-files", "-z", f":!{layout.SYNC_DIRECTORY}"), *(path.name for path in root.iterdir())}


def has_lines(content: bytes, lines: list[bytes]) -> bool:
    return {line for line in lines if not line.startswith(b"#")} <= set(content.splitlines())


def with_lines(content: bytes, lines: list[bytes]) -> bytes:
    """Add our lines to a file's content, unless it has them."""
    return content if has_lines(content, lines) else _append(without_ours(content), lines)


def without_ours(content: bytes) -> bytes:
    """Remove our comments, and the lines of ours that follow one. The same line elsewhere is the user's."""
    ours, kept, in_block = {*attributes(), *_IGNORE, *_LEAVE_OUT, b"**/.git/**/agentsync"}, [], False
    for line in content.splitlines(keepends=True):
        text = line.rstrip(b"\r\n")
        in_block = text.startswith(_COMMITS) or (text in ours and (in_block or text.startswith(b"#")))
        if not in_block:
            kept.append(line)
    return b"".join(kept)


def commits_carry(root: Path, key_ids: Iterable[str]) -> bool:
    """Tell whether this branch's `.gitattributes` asks for the sessions under one of these keys in each commit."""
    return not _commit_lines(key_ids).isdisjoint(fs.read_file(root / ".gitattributes").splitlines())


def with_commits(content: bytes, key_ids: Collection[str], key_id: str | None) -> bytes:
    """Make `.gitattributes` ask for that with one key, or with none, in place of the user's others."""
    others = _commit_lines(set(key_ids) - {key_id or ""})
    content = b"".join(line for line in content.splitlines(keepends=True) if line.rstrip(b"\r\n") not in others)
    return _append(content, _commit_lines([key_id] if key_id else []).difference(content.splitlines()))


def _commit_lines(key_ids: Iterable[str]) -> set[bytes]:
    return {_COMMITS + key_id.encode() for key_id in key_ids}


def _append(content: bytes, lines: Collection[bytes]) -> bytes:
    """Append lines in the file's own line ending."""
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    start = content + newline if lines and content and not content.endswith(b"\n") else content
    return start + b"".join(line + newline for line in lines)
