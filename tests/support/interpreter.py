"""A virtual environment whose start-up code makes the product's processes cheap. See `startup/`."""

import site
import socket
import subprocess
import sysconfig
import tempfile
import venv
from contextlib import contextmanager
from pathlib import Path

import git_agentsync
from tests.support.startup.agentsync_test_startup import CHEAP_KDF_VARIABLE, INTERPRETER_VARIABLES

STARTUP_DIRECTORY = Path(__file__).with_name("startup")


def create_environment(directory):
    """Create a virtual environment with the packages and the command of the current one, and return its interpreter."""
    venv.create(directory, symlinks=True)
    python = directory / "bin/python"
    paths = [Path(git_agentsync.__file__).parents[1], *site.getsitepackages(), STARTUP_DIRECTORY]
    if site.ENABLE_USER_SITE:
        paths.insert(1, site.getusersitepackages())
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    startup = "import agentsync_test_startup; agentsync_test_startup.configure_process()"
    (site_packages / "tests.pth").write_text("".join(f"{line}\n" for line in (*paths, startup)))
    command = directory / "bin/git-agentsync"
    command.write_text(f"#!{python}\nfrom git_agentsync.cli.main import main\nmain()\n")
    command.chmod(0o755)
    return python


@contextmanager
def run_fork_server(python):
    """Start the fork server, and yield its socket's path. Requests queue until it has imported the product."""
    # A socket's path is limited to 107 bytes, which pytest's temporary directories can exceed.
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path := f"{directory}/socket")
        listener.listen()
        with subprocess.Popen(
            [python, "-P", "-m", "agentsync_test_fork_server", str(listener.fileno())],
            env=INTERPRETER_VARIABLES | {CHEAP_KDF_VARIABLE: "1", "HOME": directory},
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        ) as server:
            listener.close()
            yield path
            errors = server.communicate()[1]
        assert server.returncode == 0, f"the fork server exited with {server.returncode}:\n{errors.decode()}"
