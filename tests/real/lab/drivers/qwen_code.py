"""Qwen Code, against a scripted OpenAI Chat Completions endpoint. `bench.shell` may also be a tool's name and input."""

import json
import uuid

from tests.real.lab.bench import MODULES, NODE, sse
from tests.real.lab.terminal import opened

QWEN = MODULES / "@qwen-code/qwen-code/cli-entry.js"
SETTINGS = {
    "security": {"auth": {"selectedType": "openai"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False},
    "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False},
}


def respond(bench, path, request):
    in_turn = any(tool["function"]["name"] == "run_shell_command" for tool in request.get("tools", ()))
    message, stop = {"role": "assistant", "content": f"re: {bench.prompt}"}, "stop"
    if in_turn and bench.shell and bench.last_turn is None:
        name, arguments = (
            ("run_shell_command", {"command": bench.shell}) if isinstance(bench.shell, str) else bench.shell
        )
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
        message, stop = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    if in_turn:
        bench.last_turn = request
    choice = {"index": 0, "delta" if request.get("stream") else "message": message, "finish_reason": stop}
    usage = {"prompt_tokens": 50_000, "completion_tokens": 5, "total_tokens": 50_005}
    answer = {"id": uuid.uuid4().hex, "model": "scripted", "choices": [choice], "usage": usage}
    return sse([answer]) if request.get("stream") else ("application/json", json.dumps(answer))


def command(bench, *args):
    """The arguments and the variables that start Qwen Code."""
    settings = bench.home / ".qwen" / "settings.json"
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text(json.dumps(SETTINGS | (json.loads(settings.read_text()) if settings.exists() else {})))
    variables = {"OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": bench.url + "/v1", "OPENAI_MODEL": "scripted"}
    # Qwen Code can miss the output of a shell that exits at once.
    (linger := bench.home / ".linger").write_text("trap 'sleep 0.5' EXIT\n")
    return [NODE, str(QWEN), *args], variables | {"QWEN_CODE_NO_RELAUNCH": "true", "BASH_ENV": str(linger)}


def qwen(bench, *args):
    argv, variables = command(bench, *args)
    return bench.run(argv, **variables)


def chat(bench, resume_id):
    session_id = resume_id or str(uuid.uuid4())
    qwen(bench, "--yolo", "--resume" if resume_id else "--session-id", session_id, "--prompt", bench.prompt)
    return session_id


def listed(bench):
    return [json.loads(line)["sessionId"] for line in qwen(bench, "sessions", "list", "--json").splitlines()]


def terminal(bench, resume_id):
    return opened(bench, *command(bench, "--resume", resume_id), "Type your message")
