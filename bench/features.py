"""Time autosync, work snapshots and the global set-up."""

import json
import os
import time
from functools import partial
from statistics import median

from bench.harness import heading, row, scratch, step
from bench.tools import Git, timed
from git_agentsync.core import layout
from tests.support.autosync import stop
from tests.support.machines import Machine


def autosync(seeds):
    heading("Autosync.", "store", "the hook, ms", "until the remote has the turn, s")
    for sessions, megabytes in ((10, 1), (1000, 100)):
        with scratch(seed=seeds[0]) as (tool, store):
            store.fill(sessions - 1, megabytes * 0.95)
            session, office, results = store.add(megabytes * 50_000), tool.office, []
            tool.send()
            office.tool("autosync", "on")
            hooks = json.loads((office.home / ".claude/settings.json").read_bytes())["hooks"]
            for _ in range(5):
                store.turn(session)
                before, started = tool.world.refs()[layout.VAULT_REF], time.perf_counter()
                hook = timed(office.run, "sh", "-c", hooks["Stop"][-1]["hooks"][0]["command"])
                while tool.world.refs()[layout.VAULT_REF] == before:
                    time.sleep(0.02)
                results.append((hook * 1000, time.perf_counter() - started))
                office.wait_for_background()
            stop(office)
            hook, arrival = map(median, zip(*results, strict=True))
            row(f"{megabytes} MB, {sessions:,} sessions", round(hook), arrival)


def work(seeds):
    columns = "`sync --work`", "`resume --work`", "sending one more change", "applying it"
    heading("Uncommitted work. Seconds.", "new files of 4 kB", *columns)
    for number in (10, 5000):
        with scratch(seed=seeds[0]) as (tool, store):
            office, session = tool.office, store.add(100_000)
            send = partial(office.tool, "sync", "--work")
            apply = partial(tool.home.tool, "resume", session, "--work", "--print")
            for each in range(number):
                office.write(f"src/{each % 50}/{each}.txt", os.urandom(2048).hex())
            first = step(send), step(apply)
            office.write("src/0/0.txt")
            row(f"{number:,}", *first, step(send), step(apply))


def everywhere(seeds):
    columns = "`init -g`", "`unlock -g`", "`sync -g`", "`sessions -g`", "added to `git clone`"
    heading("The global set-up. Seconds.", "repositories", *columns)
    for number in (1, 20):
        with scratch(Git, seed=seeds[0]) as (tool, _):
            world, private = tool.world, tool.world.bare("private.git")
            desk, laptop = (Machine(world.folder / name, "code") for name in ("desk", "laptop"))
            remotes = [world.bare(f"project-{each}.git") for each in range(number + 1)]
            for remote in remotes:
                tool.office.git("push", remote, "main")
            for remote in remotes[1:]:
                plain = median(timed(machine.git, "clone", remote.as_uri()) for machine in (desk, laptop))
                desk.at(desk.root / remote.stem).start()
            init = timed(desk.tool, "init", "-g", "--remote", private, desk.root)
            desk.tool("sync", "-g")
            unlock = timed(laptop.tool, "unlock", "-g", "--remote", private, laptop.root)
            others = [timed(laptop.tool, command, "-g") for command in ("sync", "sessions")]
            row(number, init, unlock, *others, timed(laptop.git, "clone", remotes[0].as_uri()) - plain)
