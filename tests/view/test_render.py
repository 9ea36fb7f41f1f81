import json
import re
import subprocess
import sys
import unicodedata
from base64 import b64encode
from hashlib import sha256
from html import unescape
from html.parser import HTMLParser
from itertools import islice, repeat

import pytest
from click import unstyle
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from git_agentsync.util.text import escape_controls, to_single_line
from git_agentsync.view import OUTPUT_FORMATS
from git_agentsync.view.render import SessionHeader, render_steps
from git_agentsync.view.steps import Step

HEADER = SessionHeader("7f3a", "codex", "Fix the build")
SESSION = [
    Step("user", machine="m1", hostname="laptop", text="Clean up"),
    Step("cmd", command="rm a", rationale="Tidy", output="no a", status="failed", risk="destructive"),
    Step("file", machine="m2", hostname="desktop", path="a.py", change="-x\n+y", status="ok", risk="mutating"),
    Step("tool", machine="m2", hostname="desktop", tool="read", input={"path": "a.py"}),
]
CONTROLS = ["\x1b[2J", "\x1b]0;x\x07", "\x9b", "\r", "\0", "\u202e", "\u2066", "\u2028", "\ud800"]
MARKUP = ["<script>", "</pre>", "<!--", "```", "~~~", "![a](b)", "[a]: b", "&lt;", "{{ 1 }}", "1. ", "---", "==="]
UNTRUSTED_TEXT = st.lists(st.sampled_from([*CONTROLS, *MARKUP, *"\n\t #*_`\\\"'|>-+a", "    "]), max_size=12).map(
    "".join
)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def render_document(output_format, steps=SESSION, header=HEADER):
    return "".join(render_steps(output_format, header, steps))


def render_in_all_fields(output_format, text):
    steps = [
        Step("user", machine="m", hostname=text, text=text),
        Step("cmd", command=text, rationale=text, output=text),
        Step("file", path=text, change=text),
        Step("tool", tool=text, input={text: [text]}),
    ]
    return render_document(output_format, steps, SessionHeader(text, text, text))


def parse_tags(html):
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add((tag, *(name for name, _ in attributes)))
    parser.feed(html)
    return tags


def test_control_characters_are_escaped():
    assert escape_controls("a\tb\r\n\x1b[0m\x9b\u202e\udc80日本") == "a\tb\n\\x1b[0m\\x9b\\u202e\\udc80日本"
    assert to_single_line(" a\n\tb\x07 ") == "a b\\x07"


def test_text_marks_machines_risks_and_outcomes():
    assert unstyle(render_document("text")).split("\n\n") == [
        "Fix the build\ncodex session 7f3a",
        "==== on laptop ====",
        "User\n  Clean up",
        "Command  Tidy  [destructive]  [failed]\n  $ rm a\n  | no a",
        "==== continued on desktop ====",
        "File  a.py  [mutating]\n  -x\n  +y",
        "Tool  read  [no result]\n  path: a.py\n",
    ]


def test_only_text_truncates_a_long_output():
    steps = [Step("cmd", output="\n".join(f"line {number}." for number in range(100)))]
    assert [
        output_format for output_format in OUTPUT_FORMATS if "line 50." not in render_document(output_format, steps)
    ] == ["text"]
    assert re.search(r"(?s)line 19\..*70 more lines.*line 90\.", render_document("text", steps))


def test_json_has_the_documented_shape():
    assert json.loads(render_document("json", SESSION[:1])) == {
        "format": "git-agentsync-steps",
        "formatVersion": 1,
        "session": {"id": "7f3a", "agent": "codex", "title": "Fix the build"},
        "steps": [{"kind": "user", "machine": "m1", "hostname": "laptop", "text": "Clean up"}],
    }
    assert json.loads(render_document("json", []))["steps"] == []


def test_html_allows_its_own_style_and_nothing_else():
    page = render_document("html")
    digest = b64encode(sha256(re.search(r"(?s)<style>(.*)</style>", page)[1].encode()).digest()).decode()
    assert f"default-src 'none'; style-src 'sha256-{digest}';" in page
    assert "<details><summary>Output" in page
    assert '<span class="added">+y' in page


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_out_of_range_times_and_inputs_are_rendered(output_format):
    nested = []
    for _ in range(5000):
        nested = [nested]
    document = render_document(
        output_format, [Step("tool", 10**30, tool="odd", input={"deep": nested, "number": float("nan")})]
    )
    assert "odd" in document and "NaN" not in document


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
def test_output_starts_before_the_session_ends(output_format):
    assert "Clean up" in "".join(islice(render_steps(output_format, HEADER, repeat(SESSION[0])), 5))


def test_text_without_commands_loads_no_heavy_library():
    code = (
        "import sys; from git_agentsync.view.render import SessionHeader, Step, render_steps;"
        "list(render_steps('text', SessionHeader('', '', ''), [Step('user')]));"
        "print({'rich', 'jinja2', 'tree_sitter'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("output_format", OUTPUT_FORMATS)
@SEEDED
@given(UNTRUSTED_TEXT)
def test_output_has_no_control_characters(output_format, text):
    document = re.sub(r"\x1b\[\d+m", "", render_in_all_fields(output_format, text))
    assert {char for char in document if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl")} <= {"\n", "\t"}


@SEEDED
@given(UNTRUSTED_TEXT)
def test_json_keeps_the_text(text):
    assert json.loads(render_in_all_fields("json", text))["steps"][0].get("text", "") == text.replace("\ud800", "?")


@SEEDED
@given(UNTRUSTED_TEXT)
def test_text_cannot_inject_html_elements(text):
    page = render_in_all_fields("html", text)
    assert parse_tags(page) <= parse_tags(render_in_all_fields("html", "a"))
    assert escape_controls(text).strip("\n") in unescape(page)


@settings(SEEDED, max_examples=200)
@given(UNTRUSTED_TEXT)
def test_text_cannot_inject_markdown_elements_or_hide_steps(text):
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(render_in_all_fields("md", text))
    assert {tag for tag, *_ in parse_tags(html)} <= {"h1", "h2", "p", "br", "strong", "blockquote", "pre", "code"}
    assert re.findall(r"<strong>(.*?)</strong>", html) == ["User", "Command", "File", "Tool"]
    assert html.count("<h1>") == html.count("<h2>") == 1
