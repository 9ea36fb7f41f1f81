"""Where an agent is told to run the hook of `autosync`: in its JSON settings, or in a file that is all ours.

The hook takes one argument, the moment. It runs in the session's folder and reads standard input to its end.

    start     A session opens. If the input is JSON with `"source": "resume"` and a `session_id` or `sessionId`,
              the hook waits a few seconds for a fetch, and may print `Adapter.hook_notice`.
    progress  A turn is under way: a prompt was entered, a call has ended, or the agent waits for an approval.
              If the input has a `prompt` and no tool's name, the hook may print why turns are not being sent.
    turn      A turn has ended.
    end       A session closes.

Users share these files between machines, so nothing that is written to them depends on the machine.
"""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, cast, get_args

from msgspec import Struct

from git_agentsync.adapters.common.dotfiles import has_text, write_dotfile
from git_agentsync.adapters.common.jsonedit import Document, Place
from git_agentsync.errors import AgentsyncError
from git_agentsync.util import fs

Moment = Literal["start", "progress", "turn", "end"]
# Claude Code's names for the moments, which other agents have taken over.
USUAL_EVENTS: dict[str, Moment] = {
    "SessionStart": "start",
    "UserPromptSubmit": "progress",
    "PostToolUse": "progress",
    "Stop": "turn",
    "SessionEnd": "end",
}
SCRIPT = "agentsync-hook"
SHELL_FILE = "shell"  # on Windows, the file beside the script that contains the path of git's sh.exe
LONGEST_HOOK = 15  # seconds that an agent should allow the hook
_DIRECTORY = ".agent-sync/autosync"  # relative to the home directory
_SCRIPT_PATH = f"/autosync/{SCRIPT}"
_AGENT_AND_MOMENT = re.compile(rf"{SCRIPT}\S* ([\w-]+) (\w+)")
_RELEASE_2_0 = " 2>/dev/null || true"  # after the script's absolute path and its arguments

_JAVASCRIPT = """\
// Written by `git agentsync autosync on`. It does nothing on a machine where autosync is off.
import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { homedir } from "node:os";

// Run the hook. The result is a notice for the user, or nothing. It never fails.
function agentsync(moment, cwd, input = {}) {
  return new Promise((resolve) => {
    const shell = process.platform === "win32" ? [readFileSync(`${homedir()}/%(shell)s`, "utf8")] : [];
    const [program, ...args] = [...shell, `${homedir()}/%(script)s`, "%(agent)s", moment];
    const options = { cwd, timeout: %(timeout)d, windowsHide: true };
    const hook = execFile(program, args, options, (_, printed) => resolve(printed));
    hook.stdin.on("error", () => {}).end(JSON.stringify(input));
  }).then((printed) => JSON.parse(printed).systemMessage).catch(() => undefined);
}

"""


class HookCommand(Struct, frozen=True):
    """The hook's command, in each form that an agent may need. Each form is a silent no-op if the script is missing."""

    agent: str
    windows: bool = os.name == "nt"

    def argv(self, moment: Moment) -> list[str]:
        """Return the arguments for an agent that starts no shell."""
        shell = ["powershell.exe", "-NoProfile", "-Command"] if self.windows else ["/bin/sh", "-c"]
        return [*shell, self.native(moment)]

    def posix(self, moment: Moment, git_bash: bool = False) -> str:
        """Return a line for sh. It cannot fail, since agents take some statuses for an order to block the turn.

        With `git_bash` it also works on Windows, where `~` may differ from the profile directory. `cat` consumes the
        input in place of a missing script, since some agents report a broken pipe.
        """
        homes = ["~", '"$USERPROFILE"'] if git_bash else ["~"]
        commands = [f"{home}/{_DIRECTORY}/{SCRIPT} {self.agent} {moment} 2>/dev/null" for home in homes]
        return " || ".join([*commands, "/bin/cat >/dev/null 2>&1", "true"])

    def powershell(self, moment: Moment) -> str:
        shell, script = (f"($env:USERPROFILE + '/{_DIRECTORY}/{name}')" for name in (SHELL_FILE, SCRIPT))
        return f"try {{ & ([IO.File]::ReadAllText({shell})) {script} {self.agent} {moment} }} catch {{}}; exit 0"

    def native(self, moment: Moment) -> str:
        """Return a line for an agent that uses PowerShell on Windows, and sh elsewhere."""
        return self.powershell(moment) if self.windows else self.posix(moment)

    def javascript(self, plugin: str) -> str:
        """Return a module: the plug-in's text, after a function `agentsync(moment, cwd, input)` for it to call."""
        paths = {"shell": f"{_DIRECTORY}/{SHELL_FILE}", "script": f"{_DIRECTORY}/{SCRIPT}"}
        return _JAVASCRIPT % (paths | {"agent": self.agent, "timeout": LONGEST_HOOK * 1000}) + plugin


class HookFile(Struct):
    """A plug-in or a file of hooks that holds nothing but ours."""

    path: Path
    text: str
    advice: str = ""  # what the user must still do

    def is_present(self) -> bool:
        return _SCRIPT_PATH.encode() in fs.read_file(self.path)

    def is_current(self) -> bool:
        return has_text(self.path, self.text)

    def uses_absolute_path(self, script: Path) -> bool:
        """Return whether the hook runs `script` by its absolute path, as release 2.0 wrote it."""
        return _contains_path(fs.read_file(self.path).decode(errors="replace"), script)

    def add(self, found: Collection[str] = ()) -> list[str]:
        if fs.read_file(self.path).strip() and not self.is_present():
            raise AgentsyncError(f"{self.path} is not ours, and was left as it is", "rename it, then try again")
        write_dotfile(self.path, self.text, lines=self.text)
        return []

    def remove(self, found: Collection[str] = ()) -> None:
        if self.is_present():
            self.path.resolve().unlink()
            self.path.unlink(missing_ok=True)


class HookSettings(Struct):
    """Entries in a settings file of the shape `{"hooks": {EVENT: [{"hooks": [ENTRY]}]}}`."""

    path: Path
    entries: Mapping[str, dict[str, Any]]  # by the agent's name for the event
    advice: str = ""  # what the user must still do
    section: tuple[str, ...] = ("hooks",)
    disabled_by: tuple[tuple[str, ...], bool] | None = None  # a setting and the value with which no hook runs
    enabled_by: tuple[str, ...] = ()  # a setting that must be true for any hook to run

    def is_present(self) -> bool:
        if SCRIPT.encode() not in fs.read_file(self.path):
            return False
        return any(self._ours(self._read()))

    def is_current(self) -> bool:
        document = self._read()
        ours = [(place[-4], document.get(place)) for place in self._ours(document)]
        return len(ours) == len(self.entries) and dict(ours) == self.entries and not self._is_disabled(document)

    def uses_absolute_path(self, script: Path) -> bool:
        """Return whether each event runs `script` by its absolute path, as release 2.0 wrote it."""
        installed = (json.dumps(self.list_installed_entries(event)) for event in self.entries)
        return all(_contains_path(text, script) for text in installed) and not self._is_disabled(self._read())

    def list_installed_entries(self, event: str) -> list[dict[str, Any]]:
        """Return our entries for `event` as the file has them. A file that cannot be read has none."""
        with suppress(AgentsyncError, OSError):
            document = self._read()
            return [document.get(place) for place in self._ours(document) if place[-4] == event]
        return []

    def add(self, found: Collection[str] = ()) -> list[str]:
        """Put our entries in, in place of any earlier ones. Return what was there, for `remove` to leave."""
        original, existed = self._read(), self.path.exists() and ("" in found or not self.is_present())
        self._strip(stripped := Document(original.text), found)
        if self._is_disabled(stripped):
            raise AgentsyncError(f"hooks are turned off in {self.path}", "turn them on there, then try again")
        places = [self.enabled_by, *(each for event in self.entries for each in _up((*self.section, event)))]
        there = {_name(place) for place in places if place and stripped.get(place) is not None}
        try:
            text = self._insert_entries(original if self._has_one_entry_per_event(original) else stripped)
        except ValueError as error:
            raise self._unsafe(error) from None
        lines = json.dumps(json.loads(self._insert_entries(Document("{}"))), indent=2) + "\n"
        write_dotfile(self.path, text if self.path.exists() else lines, lines)
        return sorted(there | {""} if existed else there)

    def remove(self, found: Collection[str] = ()) -> None:
        """Take our entries out, and whatever that leaves empty, unless `add` had found it there."""
        if self.is_present():
            self._strip(document := self._read(), found)
            if "" in found or self.path.is_symlink() or document.text.split() not in (["{}"], ["{", "}"]):
                write_dotfile(self.path, document.text)
            else:
                self.path.unlink()

    def _has_one_entry_per_event(self, document: Document) -> bool:
        return sorted(str(place[-4]) for place in self._ours(document)) == sorted(self.entries)

    def _insert_entries(self, document: Document) -> str:
        """Return the text with our entries. An earlier one is replaced at its index, by which Codex trusts hooks."""
        if self.enabled_by and not document.get(self.enabled_by):
            document.put(self.enabled_by, True)
        installed = {place[-4]: place for place in self._ours(document)}
        for event, entry in self.entries.items():
            if event in installed:
                document.replace(installed[event], entry)
            else:
                groups = document.get((*self.section, event))
                document.put((*self.section, event, len(groups) if isinstance(groups, list) else 0), {"hooks": [entry]})
        return document.text

    def _is_disabled(self, document: Document) -> bool:
        if self.enabled_by and (value := document.get(self.enabled_by)) is not True:
            return value is not None or bool(document.get(self.section))  # enabling would wake the user's own hooks
        return self.disabled_by is not None and document.get(self.disabled_by[0]) is self.disabled_by[1]

    def _ours(self, document: Document) -> Iterator[Place]:
        for event in _keys(document, self.section):
            for group in _keys(document, (*self.section, event)):
                for index in _keys(document, hooks := (*self.section, event, group, "hooks")):
                    if _is_ours(document.get((*hooks, index))):
                        yield (*hooks, index)

    def _strip(self, document: Document, found: Collection[str]) -> None:
        for place in reversed(list(self._ours(document))):
            document.delete(place if len(document.get(place[:-1])) > 1 else place[:-2])
            is_last = not any(document.get((*self.section, event)) for event in _keys(document, self.section))
            if is_last and self.enabled_by and _name(self.enabled_by) not in found and document.get(self.enabled_by):
                document.delete(self.enabled_by)
            for outer in _up(place[:-3]):
                if not document.get(outer) and _name(outer) not in found:
                    document.delete(outer)

    def _read(self) -> Document:
        try:
            text = fs.read_file(self.path).decode()
            return Document(text if text.strip() else "{}\n")
        except (ValueError, RecursionError) as error:
            raise self._unsafe(error) from None

    def _unsafe(self, reason: object) -> AgentsyncError:
        return AgentsyncError(
            f"{self.path} cannot be edited safely ({reason}), and was left as it is", "put that right, then try again"
        )


Hooks = HookFile | HookSettings


def _contains_path(json_text: str, path: Path) -> bool:
    """Return whether `json_text` contains `path` as a string or argument, unquoted or quoted for sh or PowerShell."""
    spellings = (path.as_posix().replace("'", quote) for quote in ("'", "''", "'\"'\"'"))
    return any(opening + json.dumps(each)[1:-1] in json_text for each in spellings for opening in "'\"")


def _is_portable_line(line: str) -> bool:
    """Return whether `line` is a form of `HookCommand`, for any platform."""
    if not (match := _AGENT_AND_MOMENT.search(line)) or match[2] not in get_args(Moment):
        return False
    command, moment = HookCommand(match[1]), cast(Moment, match[2])
    return line in (command.posix(moment), command.posix(moment, git_bash=True), command.powershell(moment))


def _is_ours(entry: Any) -> bool:
    """Tell whether an entry runs our script and nothing else."""
    match entry:
        case {"args": [*_, str(line)]} | {"command": str(line)} if _is_portable_line(line):
            return True
        case {"command": str(program), "args": list(arguments)}:
            words = [program, *map(str, arguments)]
        case {"command": str(line)}:
            try:  # this splits release 2.0's lines for PowerShell too
                words = shlex.split(line.removeprefix("& ").removesuffix(_RELEASE_2_0))
            except ValueError:
                return False
        case _:
            return False
    if words and words[0].lower().endswith("sh.exe"):
        del words[0]
    return len(words) == 3 and words[0].endswith(_SCRIPT_PATH) and words[2] in get_args(Moment)


def _keys(document: Document, place: Place) -> list[str | int]:
    value = document.get(place)
    return list(value) if isinstance(value, dict) else list(range(len(value))) if isinstance(value, list) else []


def _up(place: Place) -> list[Place]:
    """Return a place and those that hold it, the innermost first."""
    return [place[:length] for length in range(len(place), 0, -1)]


def _name(place: Place) -> str:
    return ".".join(map(str, place))
