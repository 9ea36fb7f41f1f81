"""Runs a command of the tool, and kills it outright at its N-th step: `killer.py N ARGUMENT...`.

A step is anything that can change a file, start a process or commit to a database. With N = 0 it prints their number.
"""

import os
import signal
import sqlite3
import sys

from git_agentsync.cli.main import main

CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.truncate", "os.utime", "shutil.rmtree", "subprocess.Popen"}
target, steps = int(sys.argv.pop(1)), 0


def step():
    global steps
    steps += 1
    if steps == target:
        os.killpg(0, signal.SIGKILL)


def audit(event, arguments):
    if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        step()


def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.set_trace_callback(lambda statement: statement.startswith(("COMMIT", "BEGIN")) and step())
    return connection


sys.dont_write_bytecode = True
sqlite3.connect = connect
sys.addaudithook(audit)
try:
    main()
finally:
    print(steps)
