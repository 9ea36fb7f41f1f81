"""An agent's terminal interface, on a pseudo-terminal."""

import contextlib
import os
import pty
import re
import select
import subprocess
import termios
import time

import psutil


@contextlib.contextmanager
def opened(bench, argv, variables, ready):
    """Start an agent and wait until it draws `ready`. Yields `press(keys, until)`, which waits for that text.

    It returns what was drawn since the last key, and with `keep` what was drawn before that too.
    """
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (60, 160))
    env = bench.env(**variables, TERM="xterm")
    agent = subprocess.Popen(argv, cwd=bench.cwd, env=env, stdin=theirs, stdout=theirs, stderr=theirs)

    drawn = ""  # since the last key

    def press(keys, until="", keep=False):
        nonlocal drawn
        os.write(ours, keys.encode())
        drawn, deadline = "" if keys and not keep else drawn, time.monotonic() + 60
        # Keys that follow each other closely are taken for a paste, so wait for a pause as well.
        while (more := select.select([ours], [], [], 0.5)[0]) or until not in re.sub(r"\x1b\[[\d;?]*\w", "", drawn):
            assert time.monotonic() < deadline, f"{until!r} was not drawn:\n{drawn[-3000:]}"
            drawn += os.read(ours, 65536).decode(errors="replace") if more else ""
        return drawn

    try:
        press("", ready)
        yield press
    finally:
        started = psutil.Process(agent.pid).children(recursive=True)  # a launcher's child is the agent itself
        for process in (agent, *started):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        agent.wait()
        psutil.wait_procs(started, timeout=2)
        os.close(ours)
        os.close(theirs)
