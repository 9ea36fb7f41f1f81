"""GitHub Copilot CLI in its offline mode, against a scripted OpenAI Chat Completions endpoint."""

import json
import subprocess
from contextlib import contextmanager

from tests.real.lab.bench import CACHE_DIRECTORY, MODULES
from tests.real.lab.completions import chat_completion
from tests.real.lab.terminal import opened

COPILOT = MODULES / "@github/copilot-linux-x64/copilot"


def variables(bench):
    return {
        "COPILOT_OFFLINE": "true",
        "COPILOT_PROVIDER_BASE_URL": bench.url + "/v1",
        "COPILOT_MODEL": "scripted",
        "COPILOT_PKG_CACHE_HOME": str(CACHE_DIRECTORY / "copilot"),  # or it unpacks 235 MB into every scratch home
    }


def respond(bench, path, request):
    if not path.endswith("/chat/completions"):
        return "application/json", '{"data": []}'
    return chat_completion(bench, request, "bash", {"command": bench.shell, "description": "scripted"})


def chat(bench, resume_id):
    argv = [COPILOT, "--output-format", "json", f"--prompt={bench.prompt}"]
    if resume_id:
        argv += ["--resume", resume_id]
    if bench.shell:
        argv.append("--allow-all-tools")
    printed = bench.run(argv, **variables(bench))
    return resume_id or json.loads(printed.splitlines()[-1])["sessionId"]


@contextmanager
def server(bench):
    """Yield `call(method, **params)` for the JSON-RPC server that Copilot's own SDK talks to."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    env = bench.env(**variables(bench))
    with subprocess.Popen([COPILOT, "--headless", "--stdio"], cwd=bench.cwd, env=env, **pipes) as agent:

        def call(method, **params):
            body = json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}).encode()
            agent.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            agent.stdin.flush()
            while header := agent.stdout.readline():
                agent.stdout.readline()
                message = json.loads(agent.stdout.read(int(header.split(b":")[1])))
                if message.get("id") == method:
                    assert "error" not in message
                    return message["result"]
            raise AssertionError(f"Copilot exited during {method}")

        try:
            yield call
        finally:
            agent.terminate()


def listed(bench):
    """Return the sessions of exactly this directory. The picker shows those of other directories too."""
    with server(bench) as call:
        return [each["sessionId"] for each in call("session.list", filter={"cwd": str(bench.cwd)})["sessions"]]


@contextmanager
def terminal(bench, resume_id):
    with opened(bench, [COPILOT, "--resume", resume_id], variables(bench), "Do you trust") as press:
        press("\r", "next tab", keep=True)  # the session may be drawn before or after the answer
        yield press
