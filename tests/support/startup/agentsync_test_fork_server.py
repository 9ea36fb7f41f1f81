"""Import the product once, and fork a process for each request of `agentsync_test_startup.run_in_fork_server`.

The listening socket's descriptor is the only argument. The server exits when its standard input is closed.
"""

import atexit
import gc
import importlib
import marshal
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from agentsync_test_startup import HOOK_OPTIONS

import git_agentsync

LAZY_LIBRARIES = ("argon2.low_level", "json5", "psutil", "pygit2", "rich.console", "rich.table")


def preload_modules():
    modules = [each.name for each in pkgutil.walk_packages(git_agentsync.__path__, "git_agentsync.")]
    for name in (*LAZY_LIBRARIES, *modules):
        if not name.endswith(".__main__"):
            importlib.import_module(name)
    gc.collect()
    gc.freeze()


def serve_requests(listener):
    """Return a request and its descriptors in each child. The server itself never returns."""
    children = {}  # the read end of a pipe that the child closes by exiting: (pid, the client's connection)
    while True:
        connections = [connection for _, connection in children.values()]
        readable = select.select([0, listener, *children, *connections], [], [])[0]
        for exit_pipe, (pid, connection) in list(children.items()):
            if 0 in readable or connection in readable:  # the test run or the client has ended
                os.kill(pid, signal.SIGKILL)
            elif exit_pipe not in readable:
                continue
            exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with connection, suppress(ConnectionError):
                connection.send(b"%d" % exit_code)
            os.close(exit_pipe)
            del children[exit_pipe]
        if 0 in readable:
            os._exit(0)
        if listener in readable:
            connection = listener.accept()[0]
            request, descriptors, _, _ = socket.recv_fds(connection, 1 << 18, 4)
            exit_pipe, write_end = os.pipe()
            if (pid := os.fork()) == 0:
                for each in (listener, connection, *(other for _, other in children.values())):
                    each.close()
                for descriptor in (exit_pipe, *children):
                    os.close(descriptor)
                return request, descriptors
            for descriptor in (write_end, *descriptors):
                os.close(descriptor)
            children[exit_pipe] = pid, connection


def run_request(request, descriptors):
    """Take over the client's process state, run its code, and return the exit code."""
    arguments, environment, umask, parent_pid = marshal.loads(request)
    for target, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, target)
    os.fchdir(descriptors[3])
    for descriptor in descriptors:
        os.close(descriptor)
    os.umask(umask)
    os.environb.clear()
    os.environb.update(environment)
    time.tzset()
    os.getppid = lambda: parent_pid  # hooks find the git command among their ancestors
    if arguments[:3] == HOOK_OPTIONS:
        source, sys.argv = arguments[3], ["-c", *arguments[4:]]
    else:
        source, sys.argv = Path(arguments[0]).read_text(), arguments
    try:
        exec(source, {"__name__": "__main__"})
    except SystemExit as error:
        return error.code or 0
    return 0


def main():
    preload_modules()
    request = serve_requests(socket.socket(fileno=int(sys.argv[1])))
    exit_code = 1
    try:
        exit_code = run_request(*request)
    except BaseException:
        traceback.print_exc()
    finally:
        # As the interpreter does at exit, but without freeing each object, which would copy every shared page.
        threading._shutdown()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code)


if __name__ == "__main__":
    main()
