"""OpenAI Codex CLI against a scripted Responses API."""

import json
import subprocess
import uuid
from contextlib import contextmanager

from tests.real.lab.bench import MODULES, sse


def texts(items):
    """The prompts, summaries and replies in a request, without the context that Codex adds."""
    said = (item["content"][0]["text"] for item in items if item.get("role") in ("user", "assistant"))
    return [text for text in said if not text.startswith("<")]


def respond(bench, path, request):
    if not path.endswith("/responses"):
        return "application/json", '{"models": []}'
    bench.last_turn = request["input"]
    tag = uuid.uuid4().hex
    last = request["input"][-1]
    call = {"type": "function_call", "id": f"fc_{tag}", "call_id": f"call_{tag}"}
    if isinstance(bench.shell, str) and last.get("type") != "function_call_output":
        item = call | {"name": "exec_command", "arguments": json.dumps({"cmd": bench.shell, "login": False})}
    elif isinstance(bench.shell, dict) and texts([last]) == [bench.prompt]:
        item = call | bench.shell  # a call of any other tool
    else:
        content = [{"type": "output_text", "text": f"re: {bench.prompt}"}]
        item = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": content}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    return sse(
        [
            {"type": "response.created", "response": {"id": f"resp_{tag}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{tag}", "usage": usage}},
        ]
    )


# Saved in the home as a user's would be, so that other tools can tell which provider is in use.
CONFIG = """model = "lab-model"
model_provider = "lab"
analytics.enabled = false
features.plugins = false
[model_providers.lab]
name = "lab"
base_url = "http://127.0.0.1:9/v1"
"""


def command(bench, *args, full_access=True):
    (binary,) = MODULES.glob("@openai/codex-*/vendor/*/bin/codex")
    config = bench.home / ".codex" / "config.toml"
    if not config.exists():
        config.parent.mkdir(exist_ok=True)
        config.write_text(CONFIG)
    settings = {
        "model": "lab-model",
        "model_provider": "lab",
        "model_providers.lab.name": "lab",
        "model_providers.lab.base_url": bench.url + "/v1",
        "model_providers.lab.env_key": "LAB_KEY",
        "analytics.enabled": False,
        "features.plugins": False,
    }
    if full_access:
        settings["sandbox_mode"] = "danger-full-access"
    return [str(binary), *(f"-c{key}={json.dumps(value)}" for key, value in settings.items()), *args]


def chat(bench, resume_id):
    resume = ["resume", resume_id] if resume_id else []
    argv = command(bench, "exec", "--json", "--skip-git-repo-check", *resume, bench.prompt)
    return json.loads(bench.run(argv, LAB_KEY="dummy").splitlines()[0])["thread_id"]


@contextmanager
def app_server(bench, full_access=True):
    """Yield call(method, **params) for the JSON-RPC server behind Codex's own user interfaces.

    With `until`, a call also waits for that notification. `call.process` is the server.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    env = bench.env(LAB_KEY="dummy")
    argv = command(bench, "app-server", full_access=full_access)
    with subprocess.Popen(argv, cwd=bench.cwd, env=env, **pipes) as server:

        def call(method, until=None, **params):
            print(json.dumps({"id": method, "method": method, "params": params}), file=server.stdin, flush=True)
            result = None
            for message in map(json.loads, server.stdout):
                if message.get("id") == method:
                    if "error" in message:
                        raise AssertionError(f"{method}: {message['error']}")
                    result = message["result"]
                elif message.get("method") == until:
                    until = None
                if result is not None and until is None:
                    return result
            raise AssertionError(f"the agent exited during {method}")

        call("initialize", clientInfo={"name": "lab", "version": "0"}, capabilities={"experimentalApi": True})
        call.process = server
        yield call


def thread_ids(call, **query):
    cursor = None
    while True:
        page = call("thread/list", cursor=cursor, **query)
        yield from (thread["id"] for thread in page["data"])
        if not (cursor := page["nextCursor"]):
            return


def listed(bench):
    """Mirror `codex resume --include-non-interactive`: the index, and the files only if that is empty.

    Scanning first would index stray files, and so list sessions that a user would not be offered.
    """
    query = {"cwd": str(bench.cwd), "sourceKinds": ["cli", "vscode", "exec"], "sortKey": "updated_at"}
    with app_server(bench) as call:
        return list(thread_ids(call, useStateDbOnly=True, **query)) or list(thread_ids(call, **query))


def shown(call, thread_id):
    """The prompts, commands and replies that the history view shows after a resume."""
    call("thread/resume", threadId=thread_id)
    turns = call("thread/turns/list", threadId=thread_id, sortDirection="asc", itemsView="full", limit=100)["data"]
    readers = {
        "userMessage": lambda item: item["content"][0]["text"],
        "agentMessage": lambda item: item["text"],
        "commandExecution": lambda item: "$ " + item["commandActions"][0]["command"],
    }
    return [readers[item["type"]](item) for turn in turns for item in turn["items"] if item["type"] in readers]
