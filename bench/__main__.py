"""Time the installed tool through plain git, beside its peers: python -m bench [--claude-hop PATH] [SECTION...]"""

import argparse
import shutil
import sys
import time
from collections import defaultdict
from statistics import median

from bench import history
from bench.features import autosync, everywhere, work
from bench.harness import heading, pause, row, scratch, step
from bench.processes import processes
from bench.tools import Agentsync, AgentsyncCommits, ClaudeHop, Git, GitCrypt, timed
from git_agentsync.adapters import ADAPTERS

PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def turns(tool, store, session, rounds=5):
    """Medians of sending and receiving one turn, and of the hub's growth as a share of the turn."""
    results = []
    for _ in range(rounds):
        size, before = store.turn(session), tool.hub_size()
        results.append((step(tool.send), step(tool.receive), (tool.hub_size() - before) / size))
    return [median(column) for column in zip(*results, strict=True)]


def journey(kind, agent, seed, megabytes):
    with scratch(kind, agent, seed) as (tool, store):
        store.fill(200 * megabytes // 100, megabytes * 0.955)
        session = store.add(45_000 * megabytes)
        first = step(tool.send), step(tool.receive)
        assert len(tool.home.sim.listed(str(tool.home.root))) > 1 or kind in (GitCrypt, ClaudeHop)
        return [*first, *turns(tool, store, session, 3)]


def peers(seeds):
    kinds = {"git agentsync": Agentsync, "git agentsync --commits": AgentsyncCommits}
    kinds |= {"git-crypt": GitCrypt} if shutil.which("git-crypt") else {}
    kinds |= {"claude-hop": ClaudeHop} if ClaudeHop.command else {}
    for megabytes in (10, 100):
        title = f"A {megabytes} MB Claude Code store; turns on a session of 4.5% of it. Seconds."
        heading(title, "tool", "first send", "first receive", "send a turn", "receive it", "growth / turn")
        for name, kind in kinds.items():
            runs = [journey(kind, "claude-code", seed, megabytes) for seed in seeds]
            row(name, *map(median, zip(*runs, strict=True)))


def agents(seeds):
    heading("100 MB for each agent. Seconds.", "agent", "first send", "first receive", "send a turn", "receive it")
    for agent in ADAPTERS:
        row(agent, *journey(Agentsync, agent, seeds[0], 100)[:4])


def idle(seeds):
    def times(tool):
        office = tool.office
        office.git("branch", "other")
        actions = {
            "status": lambda: office.git("status"),
            "checkout": lambda: office.git("checkout", "-q", "other"),
            "pull": lambda: office.git("pull", "-q"),
            "commit": lambda: office.git("commit", "-qam", "work"),
            "push": lambda: office.git("push", "-q"),
        }
        found = {name: [] for name in actions}
        pause()
        for _ in range(15):
            for name, action in actions.items():
                office.write("README") if name == "commit" else None
                found[name].append(timed(action) * 1000)
                office.git("checkout", "-q", "main") if name == "checkout" else None
            office.git("branch", "-f", "other")
        return {name: median(each) for name, each in found.items()}

    heading("Nothing to sync, 1,000 sessions. Milliseconds.", "command", "plain git", "added by the tool")
    with scratch(Git) as (plain, _), scratch(seed=seeds[0]) as (tool, store):
        store.fill(1000, 20)
        tool.send()
        without, added = times(plain), times(tool)
        for name in without:
            row(name, round(without[name]), round(added[name] - without[name]))


def scale(seeds):
    heading("One turn. Seconds.", "case", "send", "receive")
    for megabytes in (5, 200):
        with scratch(seed=seeds[0]) as (tool, store):
            session = store.add(megabytes * 1e6)
            tool.send()
            tool.receive()
            row(f"a session of {megabytes} MB", *turns(tool, store, session)[:2])
    histories = {"100 segments": [100], "1,000 sessions of 100": [100] * 1000, "one session of 5,000": [5000]}
    found = defaultdict(lambda: defaultdict(list))
    for name, lengths in histories.items():
        with scratch(seed=seeds[0]) as (tool, store):
            for what, cost in history.costs(tool, store, history.accumulate(tool, store, lengths), step):
                found[what][name].append(cost)
    heading("Short turns after a long history. Seconds.", "step", *histories)
    for what, columns in found.items():
        row(what, *map(median, columns.values()))


def large(seeds):
    heading("One large session.", "size", "send, s", "receive, s", "largest process sending, MB", "receiving, MB")
    for megabytes in (100, 1000):
        with scratch(seed=seeds[0]) as (tool, store):
            store.add(megabytes * 1e6)
            tool.office.write("README")
            results = []
            for machine, command in ((tool.office, "git commit -qam work && git push -q"), (tool.home, "git pull -q")):
                machine.git("config", "agentsync.wait", "600")  # or the work would go on in the background, untimed
                pause()
                started = time.perf_counter()
                peak = machine.run(sys.executable, "-c", PEAK, "sh", "-c", command).out.split()[-1]
                results.append((time.perf_counter() - started, int(peak) // 1024))
            assert tool.home.listed()
            row(f"{megabytes} MB", *(result[column] for column in (0, 1) for result in results))


def commands(seeds):
    heading("Other commands. Seconds.", "command", "1 MB, 10 sessions", "100 MB, 200 sessions")
    columns = []
    for sessions, megabytes in ((10, 1), (200, 100)):
        with scratch(seed=seeds[0]) as (tool, store):
            store.fill(sessions - 1, megabytes * 0.95)
            session, home, found = store.add(megabytes * 50_000), tool.home, {}
            home.env["AGENTSYNC_NEW_PASSPHRASE"] = home.passphrase  # the portable file's
            tool.send()
            tool.receive()
            file = tool.world.folder / "session.json"
            found["search, first time"] = timed(home.tool, "search", "no such text")
            repeatable = [
                "sessions",
                "status",
                "log",
                "search def",
                "search unheard-of",
                "show ID",
                "show ID --format html",
            ]
            for line in [*repeatable, "resume ID --print", "sync", "doctor", "export ID -o FILE", "import FILE"]:
                words = [{"ID": session, "FILE": file}.get(word, word) for word in line.split()]
                found[line] = median(timed(home.tool, *words) for _ in range(3))
            found["show ID, to its first line"] = timed(_first_line, home, session)
            for line in ("rollback ID -y", "import ID", "forget ID -y", "lock", "unlock"):
                found[line] = timed(home.tool, *line.replace("ID", session).split())
            found["passwd"] = timed(
                lambda home=home: home.tool("passwd", env={"AGENTSYNC_NEW_PASSPHRASE": "thimble orchard velvet"})
            )
            columns.append(found)
    for line in columns[0]:
        row(f"`{line}`", *(column[line] for column in columns))


def _first_line(machine, session):
    with machine.popen("git", "agentsync", "show", session) as process:
        process.stdout.readline()
        process.stdout.close()


def crowd(seeds):
    heading("`sessions` among 5,000 sessions of other projects. Seconds.", "agent", "first time", "after that")
    for agent in ADAPTERS:
        with scratch(agent=agent, seed=seeds[0]) as (tool, store):
            store.fill(10, 1)
            store.crowd(100, 50)
            first, *later = [timed(tool.office.tool, "sessions") for _ in range(4)]
            row(agent, first, median(later))


def main():
    ordered = (peers, agents, idle, processes, scale, large, commands, crowd, autosync, work, everywhere)
    sections = {each.__name__: each for each in ordered}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}; all by default")
    parser.add_argument("--claude-hop", default=shutil.which("claude-hop"), help="that peer's command")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    ClaudeHop.command = arguments.claude_hop
    for name in arguments.sections or sections:
        sections[name](arguments.seeds)


main()
