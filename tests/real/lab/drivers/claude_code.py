"""Claude Code, against a scripted Anthropic Messages endpoint."""

import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import tempfile
import termios
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.real.lab.bench import MODULES, sse

CLAUDE = MODULES / "@anthropic-ai/claude-code-linux-x64/claude"


def settings(bench):
    return {
        "ANTHROPIC_BASE_URL": bench.url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # Left alone, --print marks its sessions "sdk-cli", and the picker hides those.
        "CLAUDE_CODE_ENTRYPOINT": "lab",
    }


def respond(bench, path, request):
    """Answer with the next step of `bench.script` or the call of `bench.shell`, and after that with `re: PROMPT`.

    A step is a text, a (tool, input) pair, a list of those for one message, or a function from request to step.
    """
    if path.split("?")[0] != "/v1/messages":
        return "application/json", "{}"
    step = f"re: {bench.prompt}"
    if request.get("tools"):
        if bench.shell and bench.last_turn is None:
            step = ("Bash", {"command": bench.shell})
        elif getattr(bench, "script", None):
            step = bench.script.pop(0)
        bench.last_turn = request
    step = step(request) if callable(step) else step
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": []}
    events = [{"type": "message_start", "message": {**message, "model": request["model"], "usage": usage}}]
    for index, part in enumerate(step if isinstance(step, list) else [step]):
        if isinstance(part, str):
            block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": part}, "end_turn"
        else:
            block = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": part[0], "input": {}}
            delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(part[1])}, "tool_use"
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}]
    return sse(events)


def chat(bench, resume_id, *options, **variables):
    argv = [CLAUDE, "--print", "--output-format", "json", *options]
    if resume_id:
        argv += ["--resume", resume_id]
    if bench.shell:
        argv += ["--allowed-tools", "Bash"]
    return json.loads(bench.run(argv, stdin=bench.prompt, **settings(bench), **variables))["session_id"]


def listed(bench):
    """The rows of the real `claude --resume` picker, top first.

    The picker shows titles, never ids, so it is opened on a throwaway copy of the store in
    which each session is titled with its id. That may reveal a session with no messages.
    """
    with tempfile.TemporaryDirectory(dir=bench.home) as scratch:
        config = Path(scratch)
        if (bench.home / ".claude/projects").is_dir():
            shutil.copytree(bench.home / ".claude/projects", config / "projects")
        for path in config.glob("projects/*/*.jsonl"):
            before = path.stat()
            title = {"type": "custom-title", "customTitle": f"<{path.stem}>", "sessionId": path.stem}
            with path.open("a") as file:
                file.write("\n" + json.dumps(title, separators=(",", ":")) + "\n")
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with terminal(bench, "--resume", config=config) as screen:
            screen.wait_for("ctrl+a")
            # Rows of other worktrees are drawn and then taken back; a resize redraws what is left.
            screen.resize()
            drawn = screen.wait_for("ctrl+a")
    return list(dict.fromkeys(re.findall(r"<([0-9a-f-]{36})>", drawn)))


@contextmanager
def terminal(bench, *options, config=None, **variables):
    """Run the terminal UI on a screen tall enough for anything, and kill it at the end."""
    first_run_answers = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": ["dummy"]},
        "projects": {str(bench.cwd): {"hasTrustDialogAccepted": True}},
    }
    ((config or bench.home) / ".claude.json").write_text(json.dumps(first_run_answers))
    env = bench.env(**settings(bench), **variables, TERM="xterm") | (
        {"CLAUDE_CONFIG_DIR": str(config)} if config else {}
    )
    del env["CLAUDE_CODE_ENTRYPOINT"]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (1000, 200))
    agent = subprocess.Popen([CLAUDE, *options], cwd=bench.cwd, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        yield Screen(agent, ours)
    finally:
        agent.kill()
        agent.wait()
        os.close(ours)
        os.close(theirs)


class Screen:
    def __init__(self, agent, descriptor):
        self.agent, self.descriptor = agent, descriptor

    def press(self, keys):
        os.write(self.descriptor, keys.encode())

    def enter(self, text):
        self.press(text)
        self.wait_for(text.split()[-1])
        self.press("\r")

    def resize(self):
        termios.tcsetwinsize(self.descriptor, (1000, 180))
        self.agent.send_signal(signal.SIGWINCH)

    def wait_for(self, word):
        """Read until a word has been drawn and the terminal is quiet, and return what was drawn."""
        drawn = b""
        while select.select([self.descriptor], [], [], 1 if word.encode() in drawn else 30)[0]:
            drawn += os.read(self.descriptor, 65536)
        if word.encode() not in drawn:
            raise AssertionError(f"{word!r} was not drawn:\n{drawn.decode(errors='replace')}")
        return drawn.decode(errors="replace")
