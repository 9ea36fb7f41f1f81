"""Make `machines-2.0.tar.xz`: homes, clones and remotes as release 2.0 (commit 59bcd4a) leaves them, in each mode.

Run it like `make.py`, with that commit installed on Python 3.11. It stands for what users have on disk, so do not edit
the archive.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.format.released.make import make_archive
from tests.support.machines import Machine, World
from tests.support.released import ARCHIVE_2_0, MODES_2_0

INIT_OPTIONS = {"default": [], "commits": ["--commits"], "ref": ["--ref"]}


def make_mode(directory, mode, old_bin):
    """The office has autosync, an unsent turn and a locked second clone. The laptop has pushed since its last pull."""
    directory.mkdir(parents=True)
    world = World(directory)
    global_options = ["-g", "--remote", world.bare("private.git"), "~/code"] if mode == "global" else []

    def create_machine(name):
        machine = Machine(directory / name, "code/app")
        machine.env["PATH"] = os.pathsep.join([str(old_bin), machine.env["PATH"]])
        machine.git("clone", world.remote.as_uri(), ".")
        return machine

    office = create_machine("office")
    office.commit("README")
    office.git("push")
    hook_directory = ".husky/_" if mode == "ref" else ".git/hooks"
    office.write(f"{hook_directory}/pre-push", '#!/bin/sh\nbasename "$0" >>"$HOME/hooks.log"\n', executable=True)
    if mode == "ref":
        office.write(".husky/_/.gitignore", "*")
        office.git("config", "core.hooksPath", hook_directory)
    office.tool("init", *(global_options or INIT_OPTIONS[mode]))
    ids = {purpose: office.start() for purpose in ("unsent", "incoming")}
    if mode == "default":
        office.tool("export", ids["unsent"])
    office.commit()
    office.git("push")

    laptop = create_machine("laptop")
    laptop.tool("unlock", *global_options)
    laptop.sim.turn(ids["incoming"], "from the laptop")
    laptop.git("push")
    shutil.rmtree(laptop.home)

    office.git("clone", world.remote.as_uri(), "../locked")
    for command in ("unlock", "lock"):
        office.at(office.home / "code/locked").tool(command)
    office.git("clone", world.remote.as_uri(), "../.hidden/app")  # under the global set-up, checked but not joined
    office.tool("autosync", "on")
    office.sim.turn(ids["unsent"], "from the office")
    (office.home / "hooks.log").unlink()
    (directory / "facts.json").write_text(json.dumps({"ids": ids}))


if __name__ == "__main__":
    make_archive(ARCHIVE_2_0, make_mode, MODES_2_0, Path(sys.argv[1]))
