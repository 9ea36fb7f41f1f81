"""Start-up code of the tests' virtual environment. It runs before the product's code, even under `python -E`.

Most of a short command's time is spent on imports, so this module imports only built-in modules.
"""

import _socket
import marshal
import os
import sys

CHEAP_KDF_VARIABLE = "AGENTSYNC_TEST_CHEAP_KDF"
FORK_SERVER_VARIABLE = "AGENTSYNC_TEST_FORK_SERVER"
HOOK_OPTIONS = ["-E", "-P", "-c"]
# The interpreter reads these at start-up, so a forked process cannot apply other values than the fork server's.
INTERPRETER_VARIABLES = {"LC_ALL": "C.UTF-8", "PYTHONWARNINGS": "error::DeprecationWarning"}


def configure_process():
    if CHEAP_KDF_VARIABLE not in os.environ:
        return
    if FORK_SERVER_VARIABLE in os.environ and is_forkable(sys.orig_argv[1:]):
        run_in_fork_server(os.environ[FORK_SERVER_VARIABLE])
    sys.meta_path.insert(0, CheapKdfFinder())


def is_forkable(arguments):
    """Return whether `arguments` start the command or a foreground hook, with `INTERPRETER_VARIABLES`."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LC_ALL"))}
    if variables != INTERPRETER_VARIABLES or not arguments:
        return False
    if arguments[:3] == HOOK_OPTIONS:
        return "git_agentsync" in arguments[3] and not any(word.startswith("background-") for word in arguments)
    return os.path.basename(arguments[0]) == "git-agentsync"


def run_in_fork_server(socket_name):
    """Pass this process's arguments, environment and descriptors to the fork server, and exit as its child does."""
    request = marshal.dumps((sys.orig_argv[1:], dict(os.environb), os.umask(0), os.getppid()))
    descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1, 2, os.open(".", os.O_PATH)))
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    connection.connect(socket_name)
    connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    os.closerange(0, 2)  # a peer must see end-of-file when the child closes a pipe
    exit_code = int(connection.recv(16))
    if exit_code < 0:
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


class CheapKdfFinder:
    """Import hook that lowers the default Argon2 cost to the minimum that a key file may state."""

    def find_spec(self, name, path, target=None):
        if name != "git_agentsync.crypto.kdf":
            return None
        sys.meta_path.remove(self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)))
        exec_module = spec.loader.exec_module

        def exec_and_patch(module):
            exec_module(module)

            class Cost(module.Cost):
                memory_kib: int = 8 << 10
                passes: int = 1

            module.Cost = Cost

        spec.loader.exec_module = exec_and_patch
        return spec
