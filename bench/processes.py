"""Count the processes that the tool adds to each git command, with strace. On Windows each takes 20 to 50 ms."""

import re
from collections import Counter

from bench.harness import heading, row, scratch
from bench.tools import Agentsync, Git

KINDS = ("shells", "gits", "Pythons", "others")


def processes(seeds):
    heading("Programs started, beyond those of plain git.", "command", *KINDS)
    plain, ours = (counts(kind, seeds[0]) for kind in (Git, Agentsync))
    for name in ours:
        row(name, *(ours[name][kind] - plain[name][kind] for kind in KINDS))


def counts(kind, seed):
    with scratch(kind, seed=seed) as (tool, store):
        office, home, session, found = tool.office, tool.home, store.add(100_000), {}
        office.git("branch", "other")
        for _ in range(3):  # the first rounds fill the caches
            office.write("README")
            for line in ("status", "add README", "commit -qm work", "push -q", "pull -q", "checkout -q other"):
                found[line.split()[0]] = started(office, *line.split())
            office.git("checkout", "-q", "main")
            office.git("branch", "-f", "other")
            store.turn(session)
            office.commit("README")
            found["push of a turn"], found["pull of a turn"] = started(office, "push", "-q"), started(home, "pull")
        return found


def started(machine, *args):
    log = machine.home / "strace.log"
    machine.run("strace", "-f", "-qq", "-e", "trace=execve", "-e", "status=successful", "-o", log, "git", *args)
    return Counter(map(kind_of, re.findall(r'execve\("([^"]*)"', log.read_text())))


def kind_of(program):
    name = program.rpartition("/")[2]
    if name == "sh" or "hooks/" in program:
        return "shells"
    return "gits" if name.startswith("git") else "Pythons" if name.startswith("python") else "others"
