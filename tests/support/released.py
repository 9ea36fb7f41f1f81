"""Unpack the machines that releases 1.0 and 2.0 set up, as if the package had just been replaced by this one."""

import hashlib
import json
import os
import shutil
import sys
import tarfile
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import git_agentsync
from git_agentsync.core.session import PROJECT_SESSION
from tests.support.machines import Machine
from tests.support.simulators import simulator

ARCHIVE = Path(__file__).parents[1] / "format/released/machines.tar.xz"
ARCHIVE_2_0 = ARCHIVE.with_name("machines-2.0.tar.xz")
FROZEN_AT = Path("/tmp/agentsync-released-00000000")
MODES = ("commits", "ref", "separate")
MODES_2_0 = ("default", "commits", "ref", "global")
AGENTS = ("claude-code", "codex", "gemini-cli", "opencode", "zcode")


def with_agents(machine, clock_offset=0):
    machine.sims = {agent: simulator(agent, machine.home, clock_offset) for agent in AGENTS}
    for sim in machine.sims.values():
        sim.install()
    machine.env["PATH"] += os.pathsep + str(machine.home / ".local/bin")
    return machine


@contextmanager
def create_output_directory():
    """Yield a path that differs from FROZEN_AT only in its last eight letters, as journals hold offsets into files."""
    directory = FROZEN_AT.with_name(FROZEN_AT.name[:-8] + os.urandom(4).hex())
    directory.mkdir(mode=0o700)
    try:
        yield directory
    finally:
        shutil.rmtree(directory)


def extract_archive(archive_path, mode, output_directory, replacements, excluded_name=None):
    """Extract one mode's machines, with `replacements` applied to names and contents. Return its `facts.json`."""

    def relocate(data):
        for old, new in replacements.items():
            data = data.replace(old, new)
        return data

    with tarfile.open(archive_path) as archive:
        for entry in archive:
            path = output_directory / os.fsdecode(relocate(os.fsencode(entry.name)))
            if entry.name.partition("/")[0] != mode or path.name == excluded_name:
                continue
            if entry.isdir():
                path.mkdir(parents=True, exist_ok=True)
            else:
                path.write_bytes(relocate(archive.extractfile(entry).read()))
                os.utime(path, (entry.mtime, entry.mtime))
            path.chmod(entry.mode)
    return json.loads((output_directory / mode / "facts.json").read_text())


def unpack_2_0(mode, output_directory, python, package):
    """Return the office, whose files name the installation at `python` and `package`, and the sessions' ids."""
    office = Machine(output_directory / mode / "office", "code/app")
    paths = {b"@PYTHON@": python, b"@PACKAGE@": package, FROZEN_AT.name.encode(): output_directory.name}
    facts = extract_archive(ARCHIVE_2_0, mode, output_directory, {old: os.fsencode(new) for old, new in paths.items()})
    if office.wait_setting:
        office.git("config", "--global", "agentsync.wait", office.wait_setting)
    return office, facts["ids"]


def unpack(mode, folder):
    """Return release 1.0's office, the machine with the locked clone, and the sessions' ids by purpose."""
    machines = [with_agents(Machine(folder / mode / name, "app")) for name in ("office", "locked")]
    replacements = {
        b"@PYTHON@": os.fsencode(sys.executable),
        b"@PACKAGE@": os.fsencode(git_agentsync.__file__),
        **dict(zip(_derived(FROZEN_AT, mode), _derived(folder, mode), strict=True)),
    }
    facts = extract_archive(ARCHIVE, mode, folder, replacements, excluded_name=".gitconfig")
    for machine in machines:
        machine.sims["gemini-cli"].clock_offset = facts["time"] - time.time()  # or its sessions would have expired
        # This path is part of what the model was told, so another would be a change to the session.
        told = "update message set data = replace(data, ?, ?) where data like '%contextSnapshot%'"
        machine.sims["zcode"].sql(told, folder.name, FROZEN_AT.name)
    for checkout in (*machines, machines[0].at(machines[0].home / "side")):
        _settle(checkout)
    return *machines, facts["ids"]


def _settle(checkout):
    """Have git and the release's hooks take the unpacked files for untouched, without running the tool."""
    settings = ["core.hooksPath=/dev/null", "filter.same.clean=git cat-file blob :0:%f"]
    rules = checkout.root / checkout.git("rev-parse", "--git-path", "info/attributes").out.strip()
    original = rules.read_bytes()
    rules.write_bytes(original.replace(b"filter=agentsync", b"filter=same"))
    checkout.git(*(word for each in settings for word in ("-c", each)), "update-index", "--really-refresh")
    rules.write_bytes(original)
    for stamp in checkout.root.glob(".git/**/agentsync-tended"):
        stamp.touch()


def _derived(folder, mode):
    """Yield each value that the stores and our state derive from the folder's path."""
    yield folder.name.encode()  # also in the names of Claude Code's folders
    yield folder.name.encode().hex().encode()  # the clone's place, in its cache
    for name in ("office", "locked"):
        root = os.fsencode(folder / mode / name / "app")
        yield hashlib.sha256(root).hexdigest().encode()  # Gemini CLI's name for a project
        scope = f"{PROJECT_SESSION}@{zlib.crc32(root + b'/.git'):08x}"
        yield hashlib.sha256(f"claude-code/{scope}".encode()).hexdigest()[:24].encode()  # the memory's undo data
