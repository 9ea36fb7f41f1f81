"""A clone's unlocked keys and their retirement state."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from git_agentsync.errors import AgentsyncError, Damaged, Locked
from git_agentsync.util import fs
lazy from git_agentsync.crypto.cipher import DataKey, get_key_id
lazy from git_agentsync.crypto.keyfile import KeyFile


class Keyring:
    """Stores the keys unencrypted in a directory of the user's, since filters and hooks cannot ask for a passphrase."""

    def __init__(self, directory: Path) -> None:
        self._path, self._retired_path = directory / "keyring.json", directory / "retired.json"
        stored = self._read(self._path)
        self.secrets: dict[str, str] = stored.get("keys", {})
        self.projects: dict[str, str] = stored.get("projects", {})  # by key id
        # Set from before the global passphrase changes until this clone has its new key, so that a crash leaks nothing.
        self.is_suspended = bool(stored.get("suspended"))
        # The retirements read from key files. They persist after `lock` and after the files are deleted.
        self._retirement_state = self._read(self._retired_path)
        self._retired: dict[str, dict[str, list[str]]] = self._retirement_state.setdefault(
            "retired", {}
        )  # by successor
        self._abandons: dict[str, list[str]] = self._retirement_state.setdefault("abandons", {})

    def __bool__(self) -> bool:
        return bool(self.secrets)

    def get(self, key_id: str) -> DataKey | None:
        return DataKey(bytes.fromhex(self.secrets[key_id])) if key_id in self.secrets else None

    def get_decryption_key(self, blob: bytes) -> DataKey:
        if (key := self.get(get_key_id(blob))) is None:
            raise Locked(f"it needs key {get_key_id(blob)[:8]}, which is not unlocked in this clone")
        return key

    @property
    def abandoned(self) -> set[str]:
        """The keys whose passphrase was forgotten, according to keys that are not retired."""
        return {
            abandoned_id
            for key_id, keys in self._abandons.items()
            if key_id not in self._retired
            for abandoned_id in keys
        }

    def is_retired(self, key_id: str) -> bool:
        return key_id in self._retired or key_id in self.abandoned

    @property
    def usable_ids(self) -> list[str]:
        return sorted(key_id for key_id in self.secrets if not self.is_retired(key_id))

    def get_current_id(self) -> str:
        """Return the id of the encryption key. Clones with the same keys choose the same one."""
        if error := self.get_write_error():
            raise error
        return self.usable_ids[0]

    def get_write_error(self) -> AgentsyncError | None:
        """Return why nothing may be encrypted with these keys, or None."""
        if self.is_suspended:
            return AgentsyncError("a change of the global passphrase has not finished", "run `git agentsync unlock -g`")
        if not self.usable_ids:
            return Locked("the passphrase was changed on another machine" if self else "this clone is locked")
        return None

    def set_suspended(self, value: bool) -> None:
        if self and value != self.is_suspended:
            self.is_suspended = value
            self._save_keys()

    def get_current_key(self) -> DataKey:
        key = self.get(self.get_current_id())
        assert key is not None
        return key

    def is_trusted(self, key_id: str, name: str) -> bool:
        return not self.is_retired(key_id) or name in self._trusted_segments.get(key_id, ())

    def add(self, keys: list[DataKey], project: str) -> None:
        for key in keys:
            self.secrets[key.id] = key.secret.hex()
            self.projects.setdefault(key.id, project)
        self._save_keys()

    def record_retirements(self, file: KeyFile) -> bool:
        """Record the retirements in `file`. Return whether a key in this keyring authenticates it."""
        own = self.get(file.id)
        authentic = own is not None and file.is_signed_by(own)
        retired = {
            old: names for old, names in file.fields.retires.items() if (key := self.get(old)) and file.retires(key)
        }
        if own is not None and not authentic:
            return False
        before = json.dumps(self._retirement_state)
        for old, names in retired.items():
            if authentic or file.id not in self._retired.get(old, ()):
                self._retired.setdefault(old, {})[file.id] = names
        if authentic and file.fields.abandons:
            self._abandons[file.id] = file.fields.abandons
        if json.dumps(self._retirement_state) != before:
            self._save(self._retired_path, self._retirement_state)
        return authentic or bool(retired)

    @cached_property
    def _trusted_segments(self) -> dict[str, set[str]]:
        """The segments that each retired key is known to have written.

        The lists of current keys come first, since whoever knows an old passphrase can sign a retirement too.
        """
        vouched = {}
        for old, successors in self._retired.items():
            lists = [successors[each] for each in self.usable_ids if each in successors]
            vouched[old] = {name for names in lists or list(successors.values())[:1] for name in names}
        return vouched

    def _save_keys(self) -> None:
        self._save(self._path, {"keys": self.secrets, "projects": self.projects, "suspended": self.is_suspended})

    def _save(self, path: Path, value: object) -> None:
        fs.write_file(path, json.dumps(value).encode(), durable=True)
        self.__dict__.pop("_trusted_segments", None)

    @staticmethod
    def _read(path: Path) -> dict[str, dict[str, Any]]:
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return {}
        except ValueError, TypeError:
            raise Damaged(f"{path} is damaged", "delete it and run `git agentsync unlock`") from None
