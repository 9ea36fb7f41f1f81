"""What months of autosync leave behind: many sessions, with a segment for each message."""

import sys

# The tool itself writes the segments, but cuts them so small that each holds one message.
_SYNC = """import git_agentsync.core.segments as segments
segments.TARGET_SIZE = 700
from git_agentsync.cli.main import main
main()"""


def accumulate(tool, store, lengths):
    """Send sessions of these numbers of segments, and return their ids."""
    sessions = [store.chat(None, length // 2)[0] for length in lengths]
    tool.office.run(sys.executable, "-c", _SYNC, "sync")
    tool.send()
    return sessions


def costs(tool, store, sessions, measure, rounds=5):
    """Yield each step's name with what `measure` says of it, or with bytes. A turn goes to the last session."""
    office, home = tool.office, tool.home
    late = tool.world.clone("late")
    yield "`unlock` and import", measure(lambda: late.tool("unlock"))
    tool.receive()
    for _ in range(rounds):
        size, before = store.chat(sessions[-1], 1)[1], tool.hub_size()
        office.git("push", "-q")
        yield "growth of the remote less the turn, bytes", tool.hub_size() - before - size
        tool.receive()
        store.chat(sessions[-1], 1)
        yield "send a turn", measure(tool.send)
        yield "receive it", measure(tool.receive)
        yield "idle push", measure(lambda: office.git("push", "-q"))
    office.lose_caches()
    yield "push after losing the caches", measure(lambda: office.git("push", "-q"))
    for _ in range(50):
        home.commit()
    tool.send()
    home.git("fetch")
    yield "rebase 50 commits", measure(lambda: home.git("rebase", "origin/main"))
