"""Run a command at a terminal, and answer its questions."""

import os
import select

import pytest

pty = pytest.importorskip("pty")


class Terminal:
    def __init__(self, machine, *argv, env=None):
        self._ours, theirs = pty.openpty()
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        env = {"AGENTSYNC_PASSPHRASE": None} | (env or {})
        self._process = machine.popen(*argv, env=env, preexec_fn=lambda: os.login_tty(os.dup(0)), **streams)
        os.close(theirs)
        self.said, self._seen = "", 0

    def expect(self, text):
        while text not in self.said[self._seen :]:
            assert self._read(), f"it ended without saying {text!r}:\n{self.said}"
        self._seen = self.said.index(text, self._seen) + len(text)
        return self

    def answer(self, question, reply):
        self.expect(question)
        os.write(self._ours, f"{reply}\n".encode())
        return self

    def finish(self):
        """Return the exit status. Any further question is answered with no."""
        while self._read():
            if self.said.rstrip().endswith(("[y/N]:", "[Y/n]:")):
                os.write(self._ours, b"n\n")
        os.close(self._ours)
        return self._process.wait()

    def _read(self):
        assert select.select([self._ours], [], [], 120)[0], f"it is waiting:\n{self.said}"
        try:
            data = os.read(self._ours, 65536)
        except OSError:
            return False
        self.said += data.decode(errors="replace")
        return bool(data)
