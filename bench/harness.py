"""Set up scratch machines, time steps and print tables."""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from bench.stores import Store
from bench.tools import Agentsync, timed


@contextmanager
def scratch(tool=Agentsync, agent="claude-code", seed=1):
    with tempfile.TemporaryDirectory(prefix="agentsync-bench-") as folder:
        made = tool(Path(folder).resolve(), agent)
        yield made, Store(agent, made.office.home, made.office.root, seed)


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def pause():
    """People leave a second between commands. Within it, git reads files again that are as young as its index."""
    os.sync()
    time.sleep(1.1)


def step(action):
    pause()
    return timed(action)
