"""Render steps incrementally as text, Markdown, HTML or JSON, escaping control characters and markup."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from datetime import datetime
from hashlib import sha256
from typing import Literal
lazy from importlib.resources import files

from click import style
from msgspec import Struct
from msgspec.structs import asdict
lazy from jinja2 import Environment, StrictUndefined

from git_agentsync.util.text import CONTROL, escape_controls, to_single_line
from git_agentsync.view.steps import Step, sanitize_json

JSON_FORMAT = "git-agentsync-steps"
JSON_VERSION = 1


class SessionHeader(Struct):
    id: str
    agent: str
    title: str


def render_steps(output_format: str, header: SessionHeader, steps: Iterable[Step]) -> Iterator[str]:
    """Yield a document in one of `OUTPUT_FORMATS`, as chunks that include their newlines."""
    if output_format == "json":
        return _render_json(header, steps)
    renderer = {"text": _render_text, "md": _render_markdown, "html": _render_html}[output_format]
    title = to_single_line(header.title) or "Untitled session"
    return renderer(title, to_single_line(f"{header.agent} session {header.id}"), _build_cards(steps))


def _render_json(header: SessionHeader, steps: Iterable[Step]) -> Iterator[str]:
    session = _encode_struct(header)
    yield f'{{"format": "{JSON_FORMAT}", "formatVersion": {JSON_VERSION}, "session": {session}, "steps": ['
    for index, step in enumerate(steps):
        yield (",\n" if index else "\n") + _encode_struct(step)
    yield "\n]}\n"


def _encode_struct(struct: SessionHeader | Step) -> str:
    fields = {name: value for name, value in asdict(struct).items() if value or isinstance(struct, SessionHeader)}
    # `json.dumps` leaves C1 and bidi controls unescaped, and the output may go to a terminal.
    return re.sub(
        CONTROL, lambda control: f"\\u{ord(control[0]):04x}", json.dumps(sanitize_json(fields), ensure_ascii=False)
    )


# The view model shared by text, Markdown and HTML

_LABELS = {
    "user": "User",
    "assistant": "Assistant",
    "summary": "Compaction",
    "cmd": "Command",
    "file": "File",
    "q": "Question",
    "a": "Answer",
    "tool": "Tool",
}


class Block(Struct):
    role: Literal["prose", "command", "diff", "input", "output"]
    text: str


class Card(Struct):
    """The displayed fields of a step. Control characters are escaped; markup is not."""

    kind: str
    label: str
    subject: str  # a command's rationale, a file's path or a tool's name
    timestamp: str
    risk: str
    flags: list[str]  # deleted, failed, no result
    blocks: list[Block]
    machine_change: str  # names the step's machine if it differs from the previous step's


def _build_cards(steps: Iterable[Step]) -> Iterator[Card]:
    machine = ""
    for step in steps:
        machine_change = ""
        if step.machine and step.machine != machine:
            machine_change = f"{'continued on' if machine else 'on'} {to_single_line(step.hostname or step.machine)}"
            machine = step.machine
        yield Card(
            kind=step.kind,
            label=_LABELS[step.kind],
            subject=to_single_line(step.tool if step.kind == "tool" else step.path or step.rationale),
            timestamp=_format_time(step.time),
            risk=step.risk or "",
            flags=_get_flags(step),
            blocks=[
                Block(block.role, text)
                for block in _build_blocks(step)
                if (text := escape_controls(block.text).strip("\n"))
            ],
            machine_change=machine_change,
        )


def _get_diff_role(line: str) -> str:
    return {"+": "added", "-": "removed", "@": "hunk"}.get(line[:1], "context")


def _format_time(time: int) -> str:
    try:
        return datetime.fromtimestamp(time / 1000).strftime("%Y-%m-%d %H:%M") if time else ""
    except OverflowError, OSError, ValueError:
        return ""


def _get_flags(step: Step) -> list[str]:
    lacks_result = step.status is None and step.kind in ("cmd", "file", "q", "tool")
    flags = {"deleted": step.deleted, "failed": step.status == "failed", "no result": lacks_result}
    return [flag for flag, applies in flags.items() if applies]


def _build_blocks(step: Step) -> Iterator[Block]:
    unreadable = step.kind == "summary" and not step.text
    yield Block("prose", "(The agent keeps this summary in a form that cannot be read.)" if unreadable else step.text)
    yield Block("command", step.command)
    yield Block("diff", step.change)
    if step.input:
        fields = sanitize_json(step.input, escape_controls).items()
        yield Block("input", "\n".join(f"{name}: {_format_value(value)}" for name, value in fields))
    # The output of a successful write is only an acknowledgement.
    if step.kind != "file" or step.status == "failed":
        yield Block("output", step.output)


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# Terminal text. Transcript content is indented, so that it cannot imitate a heading.

_HEAD_LINES, _TAIL_LINES = 20, 10  # the lines shown of a long output

_COLORS = {
    "user": "cyan",
    "a": "cyan",
    "assistant": "magenta",
    "q": "magenta",
    "readOnly": "green",
    "mutating": "yellow",
    "destructive": "red",
    "failed": "red",
    "added": "green",
    "removed": "red",
    "hunk": "cyan",
}


def _render_text(title: str, subtitle: str, cards: Iterable[Card]) -> Iterator[str]:
    yield f"{style(title, bold=True)}\n{style(subtitle, dim=True)}\n"
    for card in cards:
        if card.machine_change:
            yield "\n" + style(f"==== {card.machine_change} ====", fg="blue", bold=True) + "\n"
        yield f"\n{_format_text_header(card)}\n" + "".join(
            f"  {line}\n" for block in card.blocks for line in _format_text_block(block)
        )


def _format_text_header(card: Card) -> str:
    parts = [
        style(card.label, fg=_COLORS.get(card.kind), bold=True),
        card.subject,
        *(style(f"[{tag}]", fg=_COLORS.get(tag)) for tag in (card.risk, *card.flags) if tag),
        card.timestamp and style(card.timestamp, dim=True),
    ]
    return "  ".join(filter(None, parts))


def _format_text_block(block: Block) -> list[str]:
    # Style each line separately, because pagers reset the color at a newline.
    lines = block.text.split("\n")
    match block.role:
        case "command":
            return [style(("  " if index else "$ ") + line, bold=True) for index, line in enumerate(lines)]
        case "diff":
            return [style(line, fg=_COLORS.get(_get_diff_role(line))) for line in lines]
        case "output":
            if (hidden_count := len(lines) - _HEAD_LINES - _TAIL_LINES) > 1:
                lines[_HEAD_LINES:-_TAIL_LINES] = [f"... {hidden_count:,} more lines; --format md shows them ..."]
            return [style(f"| {line}", dim=True) for line in lines]
    return lines


# CommonMark. Transcript content is escaped or fenced, so that it adds no link, image, tag or heading.

# Matches inline markup delimiters, and the markers of lists, thematic breaks and setext headings.
_MARKUP = re.compile(r"[\\`*_\[\]<>#|~&$]|^[-+=]|(?<=\d)[.)](?= |\t|$)|:(?=//)", re.MULTILINE)
_FENCE_LANGUAGES = {"command": "sh", "diff": "diff"}


def _render_markdown(title: str, subtitle: str, cards: Iterable[Card]) -> Iterator[str]:
    yield f"# {_escape_markdown(title)}\n\n{_escape_markdown(subtitle)}\n"
    for card in cards:
        if card.machine_change:
            yield f"\n## {_escape_markdown(card.machine_change[0].upper() + card.machine_change[1:])}\n"
        tags = (f"`{tag}`" for tag in (card.risk, *card.flags) if tag)
        header = " · ".join(filter(None, [f"**{card.label}**", _escape_markdown(card.subject), *tags, card.timestamp]))
        yield f"\n{header}\n" + "".join(f"\n{_format_markdown_block(block)}\n" for block in card.blocks)


def _escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _format_markdown_block(block: Block) -> str:
    if block.role == "prose":
        return "\n".join(map(_quote_line, _escape_markdown(block.text).split("\n")))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", block.text))])
    return f"{fence}{_FENCE_LANGUAGES.get(block.role, 'text')}\n{block.text}\n{fence}"


def _quote_line(line: str) -> str:
    """Quote one line. No-break spaces keep its indentation from opening a block; two spaces keep its line break."""
    line = line.expandtabs(4)
    content = line.lstrip(" ")
    indent = "\N{NO-BREAK SPACE}" * (len(line) - len(content))
    return f"> {indent}{content}  " if content else ">"


def _render_html(title: str, subtitle: str, cards: Iterable[Card]) -> Iterator[str]:
    """Render a self-contained HTML page with no scripts and no external resources."""
    source, css = (files("git_agentsync.view").joinpath(name).read_text("utf-8") for name in ("page.html", "page.css"))
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    stream = environment.from_string(source).stream(
        title=title,
        subtitle=subtitle,
        cards=cards,
        css=css,
        css_hash=b64encode(sha256(css.encode()).digest()).decode(),
        get_diff_role=_get_diff_role,
    )
    stream.enable_buffering(100)
    return stream
