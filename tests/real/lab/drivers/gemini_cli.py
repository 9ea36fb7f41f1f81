"""Gemini CLI against a scripted Gemini API.

`bench.shell` may also be a whole function call. During a turn whose prompt ends in `CROWDED` the model reports a full
context, so Gemini compresses after the call; the summary names in capitals the turns that it stands for.
"""

import json
import re
import shutil

from tests.real.lab.bench import MODULES, sse
from tests.real.lab.terminal import opened

CROWDED = "-crowded"
SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False},
}


def answer(part, tokens=10):
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": tokens, "candidatesTokenCount": 5, "totalTokenCount": tokens + 5}
    return {"candidates": [candidate], "usageMetadata": usage}


def texts(contents):
    return [part["text"] for content in contents for part in content["parts"] if "text" in part]


def summary_of(contents):
    words = (text.upper().split() for text in texts(contents) if text.startswith(("re: ", "lab summary")))
    return " ".join(["lab summary", *sorted({word for each in words for word in each} - {"RE:", "LAB", "SUMMARY"})])


def respond(bench, path, request):
    if ":countTokens" in path:
        return "application/json", '{"totalTokens": 10}'
    if ":streamGenerateContent" not in path:  # side requests: a session's title, or a compression
        return "application/json", json.dumps(answer({"text": summary_of(request["contents"])}))
    tools = {tool["name"] for group in request.get("tools", []) for tool in group.get("functionDeclarations", [])}
    if "complete_task" in tools:  # only sub-agents have it
        return sse([answer({"functionCall": {"name": "complete_task", "args": {"result": {"response": "delegated"}}}})])
    bench.last_turn, bench.system = request["contents"], request.get("systemInstruction")
    if bench.shell and not any("functionResponse" in part for part in request["contents"][-1]["parts"]):
        call = bench.shell
        if isinstance(call, str):
            call = {"name": "run_shell_command", "args": {"command": call}}
        return sse([answer({"functionCall": call}, 900_000 if bench.prompt.endswith(CROWDED) else 10)])
    return sse([answer({"text": f"re: {bench.prompt}"})])


def command(bench, *args):
    """The arguments and the variables that start Gemini."""
    settings = bench.home / ".gemini" / "settings.json"
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text(json.dumps(SETTINGS | (json.loads(settings.read_text()) if settings.exists() else {})))
    return [shutil.which("node"), str(MODULES / "@google/gemini-cli/bundle/gemini.js"), *args], {
        "GEMINI_API_KEY": "dummy",
        "GOOGLE_GEMINI_BASE_URL": bench.url,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GEMINI_CLI_NO_RELAUNCH": "true",
    }


def gemini(bench, *args):
    argv, variables = command(bench, *args)
    return bench.run(argv, **variables)


def chat(bench, resume_id):
    resume = ["--resume", resume_id] if resume_id else []
    output = gemini(bench, "--model", "gemini-2.5-flash", "--yolo", "-o", "json", *resume, "--prompt", bench.prompt)
    return json.loads(output)["session_id"]


def listed(bench):
    return re.findall(r"^ +\d+\. .*\[([^]]+)\]$", gemini(bench, "--list-sessions"), re.MULTILINE)


def terminal(bench, resume_id):
    return opened(bench, *command(bench, "--model", "gemini-2.5-flash", "--resume", resume_id), "Type your message")
