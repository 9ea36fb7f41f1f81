"""OpenCode, against a scripted Anthropic Messages endpoint."""

import json
import re
import subprocess
import uuid
from contextlib import contextmanager
from urllib.request import Request, urlopen

from tests.real.lab.bench import MODULES, sse

OPENCODE = MODULES / "opencode-linux-x64/bin/opencode"


def settings(bench, program):
    provider = {
        "npm": "@ai-sdk/anthropic",
        "options": {"baseURL": bench.url + "/v1", "apiKey": "dummy"},
        "models": {"scripted": {}},
    }
    config = {
        "provider": {"lab": provider},
        "enabled_providers": ["lab"],
        "model": "lab/scripted",
        "permission": "allow",
    }
    switches = dict.fromkeys(("DISABLE_MODELS_FETCH", "DISABLE_AUTOUPDATE", "DISABLE_DEFAULT_PLUGINS"), "1")
    variables = switches | {"CONFIG_CONTENT": json.dumps(config)}
    return {f"{program.name.upper()}_{name}": value for name, value in variables.items()}


def respond(bench, path, request):
    in_turn = bool(request.get("tools"))  # Requests for a title or a summary carry no tools.
    if in_turn and bench.shell and bench.last_turn is None:
        arguments = {"command": bench.shell, "description": "scripted"}
        block = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": "bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        stop = "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": f"re: {bench.prompt}"}
        stop = "end_turn"
    if in_turn:
        bench.last_turn = request
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "content": [], "usage": usage}
    return sse(
        [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
            {"type": "message_stop"},
        ]
    )


def chat(bench, resume_id, program=OPENCODE):
    """Times out if the resumed session's directory exists but is not bench.cwd: OpenCode never exits then."""
    resume = ["--session", resume_id] if resume_id else []
    printed = bench.run([program, "run", "--format", "json", *resume], stdin=bench.prompt, **settings(bench, program))
    return json.loads(printed.splitlines()[-1])["sessionID"]


def listed(bench, program=OPENCODE):
    printed = bench.run([program, "session", "list", "--format", "json"], **settings(bench, program))
    return [session["id"] for session in json.loads(printed or "[]")]


class Server:
    """The HTTP API that OpenCode's own clients use. It alone can compact, undo and rename without a terminal."""

    def __init__(self, bench, url, process):
        self.bench, self.url, self.process = bench, url, process

    def call(self, method, path, **body):
        data = None if method == "GET" else json.dumps(body).encode()
        with urlopen(
            Request(self.url + path, data, {"Content-Type": "application/json"}, method=method), timeout=90
        ) as got:
            return json.load(got)

    def chat(self, prompt, session_id=None, shell=None):
        # Kilo would make up a title some time after the turn.
        session_id = session_id or self.call("POST", "/session", title=prompt)["id"]
        self.bench.prompt, self.bench.shell, self.bench.last_turn = prompt, shell, None
        self.call("POST", f"/session/{session_id}/message", parts=[{"type": "text", "text": prompt}])
        return session_id

    def compact(self, session_id, summary):
        """The summary reads `re: SUMMARY`."""
        self.bench.prompt = summary
        self.call("POST", f"/session/{session_id}/summarize", providerID="lab", modelID="scripted")

    def undo(self, session_id):
        messages = [message["info"] for message in self.call("GET", f"/session/{session_id}/message")]
        prompts = [message["id"] for message in messages if message["role"] == "user"]
        self.call("POST", f"/session/{session_id}/revert", messageID=prompts[-1])


@contextmanager
def serving(bench, program=OPENCODE):
    argv, env = [program, "serve", "--port", "0"], bench.env(**settings(bench, program))
    with subprocess.Popen(argv, cwd=bench.cwd, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = (found[0] for line in process.stdout if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            yield Server(bench, next(urls), process)
        finally:
            process.kill()
