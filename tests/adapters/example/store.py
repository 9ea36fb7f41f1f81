"""Scribe stores a session in `sessions/<slug>/<id>.jsonl`, and large tool outputs in `<id>/outputs/`."""

import os
import re
from contextlib import suppress

from git_agentsync.adapters.common.folders import names_in, plain_files
from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.store import Store, Summary
from git_agentsync.util import rawjson
lazy from git_agentsync.adapters.common import processes  # psutil is slow to import


class ScribeStore(Store):
    side_files = r"outputs/.+"

    def list_directories(self):
        return [str(self.root / "sessions" / name) for name in names_in(self.root / "sessions")]

    def get_session_id(self, directory, name):
        return name.removesuffix(".jsonl") if name.endswith(".jsonl") else None

    def get_log_path(self, place):
        return self.root / "sessions" / re.sub(r"\W", "-", place.directory) / f"{place.id}.jsonl"

    def summarize(self, path):
        summary = Summary(conversation=False)
        with open(path, "rb") as file:
            for _, _, raw in lines.read_lines(file):
                match rawjson.parse_object(raw):
                    case {"type": "session", "cwd": str(directory)}:
                        summary.directory = directory
                    case {"type": "user", "text": str(text)}:
                        summary.title, summary.conversation = summary.title or text, True
                    case {"type": "title", "text": str(text)}:
                        summary.title = text
        return summary

    def list_files(self, log, summary, owned):
        return {name: entry.path for name, entry in plain_files(log.removesuffix(".jsonl"), links=True)}

    def find_pid(self, session_id, directory):
        with suppress(OSError, ValueError):
            lock = self.root / "locks" / session_id
            pid = int(lock.read_text())
            return pid if processes.is_running(pid, os.path.getmtime(lock)) else None
        return None
