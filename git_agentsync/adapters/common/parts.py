"""Messages made of the Gemini API's parts, and the tools of Gemini CLI and of Qwen Code, which was forked from it."""

import re
from collections.abc import Iterator
from typing import Any

from git_agentsync.core.events import Call, Command, FileChange, Question, Result, make_diff
from git_agentsync.util import rawjson
from git_agentsync.util.rawjson import as_dict, as_list, as_str

Json = dict[str, Any]

ACKNOWLEDGEMENT = "Got it. Thanks for the additional context!"  # the model's line after a compression's summary
_SHELL = "run_shell_command"
_LONGEST_TOOL_NAME = 64
_WRAPPER = r"(?s)<untrusted_context[^>\n]*>\n(.*)\n</untrusted_context>\Z"
_SHELL_REPORT = r"(?s)\ACommand: .*?\nDirectory: [^\n]*\n(Output: .*)\nError: [^\n]*(?=\nExit Code: )"
_SHELL_TRAILER = r"(Exit Code|Signal|Background PIDs|Process Group PGID): (.*)"


def parts(content: Any) -> list[Json]:
    listed = content if isinstance(content, list) else [content]
    if len(listed) == 1 and type(only := listed[0]) is dict and only:  # most messages; spares the loop
        return [only]
    return [{"text": part} if isinstance(part, str) else as_dict(part) for part in listed if part]


def text_of(content: Any) -> str:
    return "".join(as_str(part.get("text")) for part in parts(content) if not part.get("thought"))


def fields(content: Any, name: str) -> list[Json]:
    return [part[name] for part in parts(content) if isinstance(part.get(name), dict)]


def call_of(call: Json, unanswered: dict[str, str]) -> Call:
    """Read a `functionCall`, and note its tool in `unanswered`."""
    call_id, name, arguments = as_str(call.get("id")), as_str(call.get("name")), as_dict(call.get("args"))
    unanswered[call_id] = name
    return Call(call_id, name, arguments, _meaning(name, arguments))


def results_of(responses: list[Json], unanswered: dict[str, str], failed: bool = False) -> Iterator[Result]:
    """Read each `functionResponse` whose call is still unanswered."""
    for each in responses:
        call_id = as_str(each.get("id"))
        if call_id not in unanswered:
            continue
        response = as_dict(each.get("response"))
        value = response.get("output", response.get("error", response))
        text = re.sub(_WRAPPER, r"\1", value if isinstance(value, str) else rawjson.dumps(value).decode())
        output, exited_badly = _shell_output(text) if unanswered.pop(call_id) == _SHELL else (text, False)
        yield Result(call_id, output, failed or exited_badly or "error" in response)


def function_call(call: Call) -> Json:
    """Return the `functionCall` for another agent's call."""
    match call.meaning:
        case (Command(line, rationale),):
            name, arguments = _SHELL, {"command": line} | ({"description": rationale} if rationale else {})
        case _:
            name, arguments = call.name if call.name[0].isalpha() else f"_{call.name}", call.input
    return {"id": call.id, "name": name[:_LONGEST_TOOL_NAME], "args": arguments}


def response_part(call: Json, result: Result) -> Json:
    """Return the part that answers a `functionCall`."""
    response = {"error" if result.failed else "output": result.output}
    return {"functionResponse": {"id": call["id"], "name": call["name"], "response": response}}


def _shell_output(text: str) -> tuple[str, bool]:
    """Return what a command printed, and whether it failed."""
    text = re.sub(_SHELL_REPORT, r"\1", text)
    found: dict[str, str] = {}
    while "\n" in text:
        rest, _, last = text.rpartition("\n")
        trailer = re.fullmatch(_SHELL_TRAILER, last)
        if not trailer or trailer[1] in found:
            break
        text, found[trailer[1]] = rest, trailer[2]
    failed = found.get("Exit Code", "0") != "0" or found.get("Signal", "(none)") != "(none)"
    return "" if text == "Output: (empty)" else text.removeprefix("Output: "), failed


def _meaning(name: str, arguments: Json) -> tuple[Command | FileChange | Question, ...]:
    def field(key: str) -> str:
        return as_str(arguments.get(key))

    if name == _SHELL:
        return (Command(field("command"), field("description")),)
    if name == "write_file":
        return (FileChange(field("file_path"), make_diff("", field("content"))),)
    if name in ("replace", "edit"):
        return (FileChange(field("file_path"), make_diff(field("old_string"), field("new_string"))),)
    if name in ("ask_user", "ask_user_question"):
        return tuple(Question(as_str(as_dict(each).get("question"))) for each in as_list(arguments.get("questions")))
    return ()
