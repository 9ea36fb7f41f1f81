"""Parse and rewrite Scribe's lines. The last one with an `id` is the leaf. The prompt after an undo is marked."""

import os

from git_agentsync.adapters.jsonl.format import REMOVE, Format, Kind, Line, edit_line
from git_agentsync.util import rawjson

KINDS = {
    "user": Kind.PROMPT,
    "assistant": Kind.REPLY,
    "result": Kind.RESULT,
    "compaction": Kind.COMPACTION,
    "system": Kind.LOCAL,  # the stored system prompt
    "agentsync": Kind.LOCAL,  # the end of an import; Scribe ignores unknown types
}


class ScribeFormat(Format):
    def parse(self, raw, is_main):
        match fields := rawjson.parse_object(raw):
            case {"type": "session"}:
                return Line(Kind.AUXILIARY, "header")
            case {"type": "title", "text": title}:
                return Line(Kind.LOCAL, label=("title", title))
            case {"type": str(kind), "id": str(name), "parent": str() | None as parent}:
                line = Line(KINDS.get(kind, Kind.NOTE), name, parent, private="approvals" in fields or "undo" in fields)
                line.calls = [call["id"] for call in fields.get("calls", ())]
                line.answered_calls = [fields["call"]] if kind == "result" else ()
                line.ends_turn, line.imported = kind == "assistant", kind == "agentsync"
                line.rewind = "undo" in fields
                return line
        return None if fields is None else Line(Kind.LOCAL)

    def scrub(self, raw):
        return edit_line(raw, approvals=REMOVE, undo=REMOVE)  # in a merged log, `undo` could point at other turns

    def set_parent(self, raw, parent):
        return edit_line(raw, parent=parent)

    def localize(self, raw, relocation):
        if raw.startswith(b'{"type":"session"'):
            return edit_line(raw, session=relocation.place.id, cwd=relocation.place.directory)
        if relocation.references_store(raw) and raw.startswith(b'{"type":"result"'):
            # sessions/<slug>/<id>/outputs/<name>
            return relocation.rewrite_store_paths(
                raw, lambda names: relocation.log.with_suffix("").joinpath(*names[3:])
            )
        return raw

    def demote_compaction(self, raw, parent):
        return edit_line(raw, type="summary", parent=parent)  # a summary is sent to the model, and hides nothing

    def build_trailer(self, session_id, leaf, old_leaf):
        return [rawjson.dumps({"type": "agentsync", "id": os.urandom(8).hex(), "parent": leaf})]

    def build_label_lines(self, session_id, labels, leaf):
        return [rawjson.dumps({"type": "title", "text": labels["title"]})] if "title" in labels else []
