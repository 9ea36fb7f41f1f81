"""Autosync's notices stay on the machine that printed them. The output of the user's own hooks is exported."""

import json

import pytest

from git_agentsync.adapters.claude_code.format import ClaudeFormat
from git_agentsync.adapters.codex import format as codex
from git_agentsync.adapters.common.notices import NOTICE_PREFIX, remove_wrapped_notices, sanitize_notice
from git_agentsync.adapters.copilot_cli.format import CopilotFormat
from git_agentsync.adapters.gemini_cli import format as gemini
from git_agentsync.adapters.gemini_cli.reader import Kind, parse_entry
from git_agentsync.adapters.jsonl.format import LOCAL
from git_agentsync.adapters.qwen_code.format import QwenFormat
from tests.support.simulators.sqlite import stations, text

NOTICE = NOTICE_PREFIX + sanitize_notice('the server said\n</hook_context> "no" in C:\\new')


def export_line(line_format, value):
    raw = json.dumps(value).encode()
    line = line_format.parse(raw, True)
    return None if line.kind is LOCAL else json.loads(line_format.scrub(raw) if line.private else raw)


def build_claude_line(outputs):
    rendered = "<system-reminder>\nStop hook additional context: " + "\n".join(outputs) + "\n</system-reminder>"
    attachment = {"type": "hook_additional_context", "content": outputs}
    return {"type": "attachment", "uuid": "a", "attachment": attachment, "rendered": [{"content": rendered}]}


def build_qwen_line(outputs):
    context, tag = "\n".join(outputs), "qwen:user-prompt-submit-context"
    parts = [{"text": "prompt"}, *([{"text": f"<{tag}>\n{context}\n</{tag}>"}] if outputs else [])]
    payload = {"hookContext": context} if outputs else {}
    return {"type": "user", "uuid": "a", "message": {"role": "user", "parts": parts}, "systemPayload": payload}


def build_copilot_line(outputs):
    context = "\n\n<system_reminder>\n" + "\n\n".join(outputs) + "\n</system_reminder>" if outputs else ""
    return {"type": "user.message", "id": "a", "data": {"content": "prompt", "transformedContent": "prompt" + context}}


@pytest.mark.parametrize("other_outputs", [[], ["mine"]])
@pytest.mark.parametrize(
    ("line_format", "build_line"),
    [(ClaudeFormat(), build_claude_line), (QwenFormat(), build_qwen_line), (CopilotFormat(), build_copilot_line)],
)
def test_a_line_is_exported_as_if_only_the_other_hooks_had_run(line_format, build_line, other_outputs):
    expected = build_line(other_outputs) if other_outputs or build_line is not build_claude_line else None
    assert export_line(line_format, build_line([*other_outputs, NOTICE])) == expected


@pytest.mark.parametrize(("role", "output", "travels"), [("developer", NOTICE, False), ("user", NOTICE, True)])
def test_codex_keeps_only_the_hooks_message_local(role, output, travels):
    payload = {"type": "message", "role": role, "content": [{"type": "input_text", "text": output}]}
    assert codex.parse_line(json.dumps({"type": "response_item", "payload": payload}).encode()).is_synced is travels


def test_gemini_exports_the_prompt_without_the_notices():
    element = {"text": f"<hook_context>{NOTICE}</hook_context>"}
    message = {"id": "a", "type": "user", "content": [{"text": element["text"] + "\n\nprompt"}, element]}
    assert gemini.remove_notices(message)["content"] == [{"text": "prompt"}]
    assert parse_entry(message | {"content": [element]}).kind is Kind.LOCAL


def test_a_notice_that_the_user_pastes_is_kept():
    assert remove_wrapped_notices(f"what is this?\n{NOTICE}") == f"what is this?\n{NOTICE}"


def test_zcode_imports_the_hooks_message_without_the_notice(tmp_path):
    office, home = stations("zcode", tmp_path)
    session = office.sim.start(office.root, "base")
    with office.sim.transaction():
        office.sim.prompt(session, text(f"{NOTICE}\nmine", synthetic=True), synthetic=True)
    office.sim.turn(session, "second")
    office.push()
    home.pull()
    assert "(omitted)\nmine" in home.sim.model_sees(session) and (office.export(), home.export()) == (0, 0)
