"""Record the files that a set-up step writes, and replay them in later tests instead of running the step again."""

import os
import pickle
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.support.machines import World


def scan_directory(directory):
    """Return the mode, size and times of each path below `directory`, parents first."""
    entries = {}
    with os.scandir(directory) as children:
        for child in children:
            status = child.stat(follow_symlinks=False)
            entries[child.path] = status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if stat.S_ISDIR(status.st_mode):
                entries |= scan_directory(child.path)
    return entries


class Snapshot:
    """A step's result, and the difference between the scans `before` and `after` it."""

    def __init__(self, result, before, after):
        self._result = pickle.dumps(result)
        self._deleted = [(path, before[path][0]) for path in reversed(before) if path not in after]
        self._written = [
            (path, mode, mtime, None if stat.S_ISDIR(mode) else Path(path).read_bytes())
            for path, (mode, _, mtime, _) in after.items()
            if after[path] != before.get(path)
        ]

    def restore(self):
        for path, mode in self._deleted:
            with suppress(FileNotFoundError):
                os.rmdir(path) if stat.S_ISDIR(mode) else os.unlink(path)
        for path, mode, _, content in self._written:
            if content is None:
                os.makedirs(path, exist_ok=True)
            else:
                Path(path).unlink(missing_ok=True)  # git's objects are read-only
                Path(path).write_bytes(content)
            os.chmod(path, stat.S_IMODE(mode))
        for path, _, mtime, _ in self._written:
            os.utime(path, ns=(mtime, mtime))
        return pickle.loads(self._result)


class CachedWorld(World):
    """A world that replays set-up steps from `snapshots`, until the test changes a file by other means.

    Stores and state contain absolute paths, so all worlds that share `snapshots` must have the same `folder`.
    """

    def __init__(self, folder, snapshots):
        self.folder, self.remote = folder, folder / "remote.git"
        self._snapshots, self._history, self._scan = snapshots, (), {}
        self.bare("remote.git")

    def bare(self, name):
        return self.run_cached(partial(super().bare, name), "bare", name)

    def first(self, *options, **settings):
        return self.run_cached(partial(super().first, *options, **settings), "first", options, settings)

    def join(self, name, *options, **settings):
        return self.run_cached(partial(super().join, name, *options, **settings), "join", name, options, settings)

    def run_cached(self, step, *key):
        if not self._is_unchanged():
            self._scan = None
            return step()
        self._history += (repr((key, self.remote)),)
        if self._history not in self._snapshots:
            before, self._scan = self._scan, None
            result = step()
            self._snapshots[self._history] = Snapshot(result, before, scan_directory(self.folder))
        # The first test gets restored files too, so that no result depends on the order of the tests.
        result = self._snapshots[self._history].restore()
        self._scan = scan_directory(self.folder)
        return result

    def _is_unchanged(self):
        with suppress(FileNotFoundError):  # a background job has deleted a file during the scan
            return self._scan is not None and self._scan == scan_directory(self.folder)
        return False
