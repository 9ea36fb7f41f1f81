"""Read objects through `git cat-file` and write them through `git fast-import`.

`git cat-file` starts in 2 ms, whereas importing pygit2 takes 70.
"""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, Popen
from typing import IO, NamedTuple
lazy import hashlib

from git_agentsync.errors import AgentsyncError
from git_agentsync.git.command import EMPTY_TREE, Git, GitFailed
from git_agentsync.util.windows import is_broken_pipe

BATCH_SIZE = 64  # requests that fit into any pipe buffer, so that writing them never blocks


class ObjectInfo(NamedTuple):
    oid: str
    type: str
    size: int


class Change(NamedTuple):
    """One path that differs. A side that lacks it, or has anything but a plain file there, is empty."""

    path: str
    old: str
    new: str


class ObjectReader:
    def __init__(self, git: Git) -> None:
        self._git = git
        self._process: Popen[bytes] | None = None

    def get_info(self, name: str) -> ObjectInfo | None:
        return self._query("info", name)[0]

    def resolve_oid(self, name: str) -> str | None:
        info = self.get_info(name)
        return info.oid if info else None

    def read(self, name: str) -> bytes | None:
        return self._read_content(*self._query("contents", name))

    def read_small(self, oids: Sequence[str], limit: int) -> dict[str, bytes]:
        """Return those of at most BATCH_SIZE objects that have at most `limit` bytes, in two round trips."""
        responses = self._send("info", oids)
        small = [oid for oid in oids if (info := self._read_info(oid, responses)) and info.size <= limit]
        self._send("contents", small)
        return {oid: self._read_content(self._read_info(oid, responses), responses) or b"" for oid in small}

    def read_prefix(self, name: str, length: int) -> bytes:
        """Return the first `length` bytes of an object of any size."""
        info, responses = self._query("contents", name)
        if info is None:
            return b""
        prefix = responses.read(min(info.size, length))
        remaining = info.size - len(prefix) + 1
        while remaining and (chunk := responses.read(min(remaining, 1 << 20))):
            remaining -= len(chunk)
        return prefix

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None

    def _query(self, command: str, name: str) -> tuple[ObjectInfo | None, IO[bytes]]:
        if "\n" in name:
            return None, self._send(command, [])
        responses = self._send(command, [name])
        return self._read_info(name, responses), responses

    def _send(self, command: str, names: Sequence[str]) -> IO[bytes]:
        """Send `command` for each of `names`, and return git's output stream."""
        self._process = self._process or self._git.start("cat-file", "--batch-command", stderr=DEVNULL)
        requests, responses = self._process.stdin, self._process.stdout
        assert requests and responses
        with suppress(BrokenPipeError):  # git has exited, which `_read_info` reports
            requests.write(os.fsencode("".join(f"{command} {name}\n" for name in names)))
            requests.flush()
        return responses

    def _read_info(self, name: str, responses: IO[bytes]) -> ObjectInfo | None:
        fields = responses.readline().split()
        if not fields:
            self.close()
            raise AgentsyncError(
                f"git could not read {name}", "run `git fsck`; in a partial clone, reconnect to the remote"
            )
        return ObjectInfo(fields[0].decode(), fields[1].decode(), int(fields[2])) if fields[-1].isdigit() else None

    @staticmethod
    def _read_content(info: ObjectInfo | None, responses: IO[bytes]) -> bytes | None:
        if info is None:
            return None
        data = responses.read(info.size)
        responses.read(1)
        return data


def list_changes(git: Git, command: str, *args: str) -> Iterator[Change]:
    """Run `diff-tree` or `diff-index`, and yield the paths that differ."""
    fields = git.read_fields(command, "-r", "-z", "--no-renames", "--ignore-submodules=none", *args)
    for meta, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old, new, _ = meta[1:].split()
        yield Change(path, old if old_mode.startswith("100") else "", new if new_mode.startswith("100") else "")


_MESSAGE = b"chore: encrypted agent sessions [skip ci]\n"
_SCRATCH_REF = "refs/agentsync/scratch"


def compute_blob_id(data: bytes) -> str:
    digest = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    digest.update(data)
    return digest.hexdigest()


class Packer:
    """Writes blobs, uncompressed since zlib gains nothing on ciphertext. Only `commit` makes them visible."""

    def __init__(self, git: Git) -> None:
        settings = ("-c", "core.compression=0", "-c", "pack.compression=0", "-c", "fastimport.unpackLimit=16")
        self._git = git
        self._process = git.start(*settings, "fast-import", "--quiet", "--force", "--depth=0", start_new_session=True)

    def add(self, data: bytes) -> str:
        self._send(b"blob\ndata %d\n" % len(data), data, b"\n")
        return compute_blob_id(data)

    def commit(
        self,
        ref: str | None,
        parent: str | None,
        tree: str,
        added: Mapping[str, str],
        removed: Iterable[str],
        merge_parents: Iterable[str] = (),
    ) -> str:
        """Commit `tree` with these changes, point `ref` at the commit if there is one, and return the commit's id."""
        name = (ref or _SCRATCH_REF).encode()
        self._send(b"reset %s\ncommit %s\nmark :1\ncommitter %s\n" % (name, name, self._get_identity()))
        self._send(b"data %d\n%s" % (len(_MESSAGE), _MESSAGE))
        lines = [*([f"from {parent}"] if parent else []), *(f"merge {each}" for each in merge_parents)]
        lines += [] if parent or tree == EMPTY_TREE else [f'M 040000 {tree} ""']
        lines += (f"D {path}" for path in removed)
        lines += (f"M 100644 {oid} {path}" for path, oid in added.items())
        lines += ["", "get-mark :1", *([] if ref else [f"reset {_SCRATCH_REF}"]), ""]
        self._send("\n".join(lines).encode())
        return self.close().decode().strip()

    def close(self) -> bytes:
        output, stderr = self._process.communicate()
        if self._process.returncode:
            raise GitFailed("fast-import", stderr)
        return output

    def _get_identity(self) -> bytes:
        """Return the configured identity, which many servers require. A guessed one would reveal the host name."""
        identity = self._git.run("-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT", check=False)
        return b"%s> %d +0000" % (identity.rpartition(b">")[0] or b"agentsync <agentsync@invalid", time.time())

    def _send(self, *chunks: bytes) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.writelines(chunks)
        except OSError as error:
            if not is_broken_pipe(error):  # of which `close` reports the reason
                raise
