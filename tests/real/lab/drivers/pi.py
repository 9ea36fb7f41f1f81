"""pi, against a scripted OpenAI Chat Completions endpoint."""

import json

from tests.real.lab.bench import MODULES, NODE
from tests.real.lab.completions import chat_completion
from tests.real.lab.terminal import opened

PACKAGE = MODULES / "@earendil-works/pi-coding-agent"
# pi has no command that lists sessions, so this makes the call that fills its picker.
LIST = """
const { SessionManager } = await import(process.argv[1]);
console.log(JSON.stringify((await SessionManager.list(process.cwd())).map((session) => session.id)));
"""


def respond(bench, path, request):
    if not path.endswith("/chat/completions"):
        return "application/json", "{}"
    return chat_completion(bench, request, "bash", {"command": bench.shell})


def command(bench, *args):
    """Return the arguments and the variables that start pi. The endpoint can only be given in models.json."""
    folder = bench.home / ".pi" / "agent"
    folder.mkdir(parents=True, exist_ok=True)
    lab = {"baseUrl": bench.url + "/v1", "api": "openai-completions", "apiKey": "dummy", "models": [{"id": "scripted"}]}
    (folder / "models.json").write_text(json.dumps({"providers": {"lab": lab}}))
    return [NODE, str(PACKAGE / "dist/bundle/cli.js"), *args], {"PI_OFFLINE": "1"}


def chat(bench, resume_id, *options):
    argv, variables = command(bench, "--mode", "json", *(["--session", resume_id] if resume_id else []), *options)
    printed = bench.run(argv, stdin=bench.prompt, **variables)
    assert bench.last_turn, f"pi did not call the model:\n{printed}"
    return json.loads(printed.splitlines()[0])["id"]


def listed(bench):
    module = (PACKAGE / "dist/core/session-manager.js").as_uri()
    return json.loads(bench.run([NODE, "--input-type=module", "--eval", LIST, module]))


def terminal(bench, resume_id):
    return opened(bench, *command(bench, "--session", resume_id), "scripted")
