"""Make `machines.tar.xz`: homes, clones and remotes as release 1.0 (commit 9fc8acf) leaves them, in each mode.

Install that commit in an environment of its own, and run this from the top of the repository, on Linux with a git older
than 2.54. `unshare` keeps the computer's name out of the segments:

    unshare -Uru sh -c 'hostname frozen && python -m tests.format.released.make OLD_ENVIRONMENT/bin'

`tests/support/released.py` unpacks the result. It stands for what users have on disk, so do not edit it.
"""

import io
import json
import os
import re
import shutil
import sys
import tarfile
import time
from pathlib import Path

from tests.support.machines import PASSPHRASE, Machine, World
from tests.support.released import ARCHIVE, FROZEN_AT, MODES, with_agents


def make(folder, mode, old_bin):
    """The office and a locked clone are to be upgraded. The laptop never is, and only its pushes are kept."""
    folder.mkdir(parents=True)
    world, ids = World(folder), {}
    remote = ["--remote", world.bare("private.git")] if mode == "separate" else []

    def clone(name):
        machine = with_agents(Machine(folder / name, "app"))
        machine.env["PATH"] = os.pathsep.join([str(old_bin), machine.env["PATH"]])
        machine.git("clone", world.remote.as_uri(), ".")
        return machine

    def send(sender, receiver=None):
        sender.commit()
        sender.git("push")
        if receiver:
            receiver.git("pull")

    office = clone("office")
    for hook in ("pre-commit", "pre-push"):
        office.write(f".git/hooks/{hook}", '#!/bin/sh\nbasename "$0" >>"$HOME/hooks.log"\n', executable=True)
    office.commit("README")
    office.git("branch", "before-init")
    office.passphrase = "the passphrase of a key that is retired"
    office.tool("init", *([] if mode == "commits" else ["--ref", *remote]))
    for agent, sim in office.sims.items():
        ids |= {f"{kind} {agent}": sim.start(str(office.root), "base") for kind in ("undoable", "moving")}
    ids |= {kind: office.start() for kind in ("unsent", "aliased", "rolled back")}
    office.tool("export", ids["aliased"], "--alias", "first")
    send(office)
    office.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": PASSPHRASE})
    office.passphrase = PASSPHRASE
    send(office)

    laptop = clone("laptop")
    laptop.tool("unlock", *remote)
    for agent, sim in laptop.sims.items():
        sim.turn(ids[f"undoable {agent}"], "second")
        ids[f"deleted {agent}"] = sim.start(str(laptop.root), "base")
    for kind in ("aliased", "rolled back"):
        laptop.sim.turn(ids[kind], "second")
    ids["forgotten"] = laptop.start()
    laptop.write(laptop.sim.folder(laptop.root) / "memory/MEMORY.md", "remember this\n")
    send(laptop, office)

    for agent, sim in office.sims.items():
        sim.delete(ids[f"deleted {agent}"])
    office.tool("rollback", "-y", ids["rolled back"])
    office.tool("forget", "-y", ids["forgotten"])
    office.sim.turn(ids["forgotten"], "second")
    ids["ignored"] = office.start()
    office.tool("ignore", ids["ignored"])
    office.tool("autosync", "on")
    office.git("worktree", "add", "-b", "side", office.home / "side")
    send(office, laptop)
    office.sim.turn(ids["unsent"], "second")
    ids["in the worktree"] = office.at(office.home / "side").start()

    locked = clone("locked")
    locked.tool("unlock", *remote)
    locked.tool("lock")

    for agent, sim in laptop.sims.items():
        sim.turn(ids[f"moving {agent}"], "later")
    send(laptop)
    if mode == "commits":
        ids["in a commit only"] = laptop.start()
        laptop.commit()
        laptop.git("push", "--no-verify")
    (office.home / "hooks.log").unlink()
    (folder / "facts.json").write_text(json.dumps({"ids": ids, "time": time.time()}))
    shutil.rmtree(laptop.home)


def make_archive(archive_path, make_mode, modes, old_bin):
    """Set up each mode with the old environment, and archive it with placeholders for that interpreter and package."""
    for mode in modes:
        make_mode(FROZEN_AT / mode, mode, old_bin)
    python, package, *_ = next(FROZEN_AT.glob("ref/office/**/.git/agentsync/tool")).read_bytes().splitlines()
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(FROZEN_AT.rglob("*"), key=lambda path: (path.is_file(), path.name, path)):
            if path.suffix == ".sample" or path.parent.match(".local/bin"):
                continue
            entry = archive.gettarinfo(path, path.relative_to(FROZEN_AT))
            data = (
                path.read_bytes().replace(python, b"@PYTHON@").replace(package, b"@PACKAGE@") if entry.isfile() else b""
            )
            if path.name == "codex.json" or path.match("autosync/settings.json"):
                data = re.sub(rb'"path":"[^"]*"', b'"path":""', data)  # our PATH
            assert not any(os.fsencode(each) in data for each in (old_bin.parent, Path.cwd())), path
            entry.size, entry.uname, entry.gname = len(data), "", ""
            archive.addfile(entry, io.BytesIO(data))
    shutil.rmtree(FROZEN_AT)


if __name__ == "__main__":
    make_archive(ARCHIVE, make, MODES, Path(sys.argv[1]))
