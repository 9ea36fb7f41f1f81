"""The user's clones, each with a folder under `~/.agent-sync/clones/` and a record of where it is and has been."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
lazy import shutil

import msgspec
from msgspec import Struct, field

from git_agentsync.errors import Damaged
from git_agentsync.state.hookfiles import HookFiles, user_folder
from git_agentsync.util import fs


class Stay(Struct):
    """The time for which a folder has been a checkout of a clone, as far as it was noticed. In epoch milliseconds."""

    since: int
    until: int = 0  # 0 while it still is one


class CloneRecord(Struct):
    place: str  # the common git directory
    scope: str  # see UserState
    cutoff: int  # sessions that were last active before this go only when asked for
    projects: set[str] = field(default_factory=set)  # the ids that its keys give the project
    addresses: set[str] = field(default_factory=set)  # of every remote that it has had
    folders: dict[str, Stay] = field(default_factory=dict)
    newest_excluded: int | None = None  # when the latest session that `cutoff` excluded at set-up was last active

    def is_same_project(self, other: CloneRecord) -> bool:
        """Compare ids and addresses. Two projects that were made from one template can share its key and id."""
        has_no_address = not (self.addresses and other.addresses)
        return bool(self.projects & other.projects) and (has_no_address or bool(self.addresses & other.addresses))


def load(folder: Path) -> CloneRecord | None:
    data = fs.read_file(folder / "clone.json")
    try:
        return msgspec.convert(json.loads(data), CloneRecord) if data else None
    except ValueError:
        raise Damaged(f"{folder / 'clone.json'} is damaged", "delete it and run `git agentsync unlock`") from None


def save(folder: Path, record: CloneRecord) -> None:
    # The standard encoder can write the lone surrogates that stand for a path's invalid bytes.
    data = json.dumps(msgspec.to_builtins(record, order="sorted")).encode()
    if data != fs.read_file(folder / "clone.json"):
        fs.write_file(folder / "clone.json", data, durable=True)


def all_clones() -> Iterator[tuple[Path, CloneRecord]]:
    for folder in sorted((user_folder() / "clones").glob("*")):
        with suppress(Damaged):
            if record := load(folder):
                yield folder, record


def exists(folder: Path, record: CloneRecord) -> bool:
    """Tell whether a clone is still where it was last used."""
    return HookFiles(Path(record.place)).clone_folder == folder


def forget_keys(folder: Path) -> None:
    """Delete a clone's keys, and every cache that may hold a title or text of its sessions."""
    (folder / "keyring.json").unlink(missing_ok=True)
    for owner in (folder, user_folder()):
        shutil.rmtree(owner / "cache", ignore_errors=True)
