"""Determine which lines of a log form the conversation, and their sync order. Stores offsets, not line contents.

Lines form a tree through their parent ids. The agent resumes from one leaf, and sends the chain of its ancestors to the
model. A line outside that chain is not necessarily rewound: two windows on one session each write their own branch.
"""

from array import array
from bisect import bisect
from enum import Enum, auto
from typing import Any, BinaryIO

from git_agentsync.adapters.jsonl import lines
from git_agentsync.adapters.jsonl.format import (
    AUXILIARY,
    COMPACTION,
    LOCAL,
    NOTE,
    PROMPT,
    REPLY,
    RESULT,
    Format,
    Kind,
    Line,
)
from git_agentsync.adapters.jsonl.lines import Offset

_NO_PARENT = -1  # the parent of the first line


class State(Enum):
    LIVE = auto()  # on the active chain, or attached to it, like the results of parallel calls
    BRANCH = auto()  # outside the chain, with no evidence of a rewind; it is synced
    REWOUND = auto()  # undone by the user; it is dropped on all machines
    # Outside the chain, and older than the last import. Either a merge detached it, or an agent that was already
    # running orphaned it. It is neither exported nor dropped, so the next merge reattaches it if the merged session
    # contains it.
    DETACHED = auto()


class Position(Offset):
    """The cursor of one log."""

    leaf: str | None = None  # the live leaf at `offset`
    last: str | None = None  # the live leaf of the whole file, which differs if a call was withheld


class Tree:
    """Indexes the lines of a log that have an id, in file order, starting at the position `since`."""

    def __init__(self, file: BinaryIO, log_format: Format, is_main: bool, since: Position | None = None) -> None:
        since = since or Position()
        self.file, self._format = file, log_format
        self.ids: list[str] = []
        self.kinds: list[Kind] = []
        self.starts, self.ends = array("q"), array("q")
        self.private: set[int] = set()
        self.labels: dict[str, Any] = {}
        self.truncation_ids: list[str] = []  # the lines that mark a truncation by a rewind
        self.self_contained = True  # False if a line references one before `since`, other than `since.leaf`
        self._end = since.offset  # the end offset of the last complete line
        self._parents, self._message_hashes = array("q"), array("q")
        self._indexes: dict[str | None, int] = {since.leaf: _NO_PARENT}
        # Maps the ids that the last compaction kept to its summary's index.
        self._reparented: dict[str | None, int] = {}
        self._open_calls: dict[str, int] = {}
        self._abandoned_leaves: dict[int, int] = {}  # for a line whose parent is not the leaf: the leaf at that time
        self._rewound: set[int] = set()
        self._import_end = 0  # the number of lines before the end of the last import
        self._old_leaves: set[str] = set()  # the leaves before imports, if the format records them
        self._first_kept: dict[int, int] = {}  # for a compaction whose first kept line is LOCAL: that line
        self._base_leaf, self._is_turn_complete = since.leaf, True
        self._previous = self._tip = _NO_PARENT
        self._extend_from = 0
        self._duplicate_id: str | None = None  # the id of the last line that was a duplicate of an earlier one
        self._scan_lines(is_main, since.offset)
        self.states = self._compute_states()

    def read_line(self, index: int) -> bytes:
        """Return a line. A compaction's first kept line, if LOCAL, is replaced with the next synced one."""
        self.file.seek(self.starts[index])
        raw = lines.strip_line(self.file.read(self.ends[index] - self.starts[index]))
        if index in self._first_kept:
            kept = (
                i for i in self._list_ancestors(index) if i > self._first_kept[index] and self.kinds[i] is not LOCAL
            )
            return self._format.set_first_kept(raw, self.ids[min(kept)])
        return raw

    def list_synced(self, end_index: int) -> list[int]:
        """Return the synced indexes below `end_index`, in order. Each branch is contiguous, between live turns."""
        states, kinds, live, branch = self.states, self.kinds, State.LIVE, State.BRANCH
        indexes = [i for i in range(end_index) if states[i] is live or states[i] is branch]
        if branch in states:
            turns = [i for i in indexes if states[i] is live and kinds[i] in (PROMPT, COMPACTION)]
            branch_roots: dict[int, int] = {}  # for each line of a branch, the branch's first line
            last_prompt: dict[int, int] = {}
            for index in (i for i in indexes if states[i] is branch):
                parent = self._parents[index]
                first = branch_roots.get(parent, index)
                if kinds[index] is PROMPT:
                    first = index if last_prompt.get(first, _NO_PARENT) > parent else first
                    last_prompt[first] = index
                branch_roots[index] = first
            # A branch is placed after the end of the live turn in which it began.
            sort_keys = {i: (bisect(turns, branch_roots.get(i, i)), branch_roots.get(i, _NO_PARENT)) for i in indexes}
            indexes.sort(key=sort_keys.__getitem__)
        return [index for index in indexes if kinds[index] is not LOCAL]

    def list_rewound_ids(self) -> list[str]:
        return [line_id for line_id, state in zip(self.ids, self.states, strict=True) if state is State.REWOUND]

    def get_leaf(self, end_index: int) -> str | None:
        """Return the id of the last node of the live chain before `end_index`."""
        nodes = (
            i for i in reversed(range(end_index)) if self.states[i] is State.LIVE and self.kinds[i] is not AUXILIARY
        )
        return next((self.ids[index] for index in nodes), self._base_leaf)

    def get_position(self, end_index: int) -> Position:
        """Return the position from which reading continues with the line at `end_index`."""
        offset = self.starts[end_index] if end_index < len(self.ids) else self._end
        checksum = lines.compute_checksum(self.file, offset)
        return Position(offset, checksum, self.get_leaf(end_index), self.get_leaf(len(self.ids)))

    def find_unanswered(self) -> int | None:
        """Return the first index of the model's last message, if it has a tool call without a result."""
        messages = (i for i in reversed(range(len(self.ids))) if self.kinds[i] in (PROMPT, REPLY))
        last = next((index for index in messages if self.states[index] is State.LIVE), _NO_PARENT)
        pending = [i for i in self._open_calls.values() if i == last or self._is_same_message(i, last)]
        if not pending:
            return None
        first = min(pending)
        while self._is_same_message(first - 1, first):
            first -= 1
        return first

    @property
    def unfinished(self) -> bool:
        return not self._is_turn_complete

    def _is_same_message(self, first: int, second: int) -> bool:
        return min(first, second) != _NO_PARENT and self._message_hashes[first] == self._message_hashes[second] != 0

    def _scan_lines(self, is_main: bool, offset: int) -> None:
        parse = self._format.parse
        self.file.seek(offset)
        for start, end, raw in lines.read_lines(self.file, offset):
            if (line := parse(raw, is_main)) is None:
                continue
            self._end = end
            if line.id and line.id not in self._indexes:
                self._add_line(line, line.id)
                self.starts.append(start)
                self.ends.append(end)
            elif line.id:
                self._duplicate_id = line.id
            if line.label:
                self.labels[line.label[0]] = line.label[1]
            if line.leaf is not None and line.leaf in self._indexes:
                self._tip = self._indexes[line.leaf]
                self._extend_from = len(self.ids) if line.pinned else self._tip + 1
            elif line.leaf is not None:
                self.self_contained = False
            if line.rewind:
                self._mark_rewound()
            if line.imported:
                self._import_end, self._rewound = len(self.ids), set()
                self._old_leaves.update([line.old_leaf] if line.old_leaf else [])

    def _add_line(self, line: Line, line_id: str) -> None:
        index, kind = len(self.ids), line.kind
        parent = self._previous
        if self._format.linked:
            parent_index = self._reparented.get(line.parent) if kind is not COMPACTION else None
            parent_index = parent_index or self._indexes.get(line.parent)
            if parent_index is not None and parent_index < index and (line.parent or kind is not COMPACTION):
                parent = parent_index
            elif kind is not AUXILIARY:
                # A parent lost to a truncated line must not detach all earlier lines from the chain.
                self.self_contained = False
        self._indexes[line_id] = index
        self.ids.append(line_id)
        self.kinds.append(kind)
        self._parents.append(parent)
        self._message_hashes.append(hash(line.message_id) if line.message_id else 0)
        if line.private:
            self.private.add(index)
        if line.truncation:
            self.truncation_ids.append(line_id)
        if kind is AUXILIARY:
            return
        if forks := parent != self._tip:
            self._abandoned_leaves[index] = self._tip
        self._previous = self._tip = index
        self._extend_from = index + 1
        if kind is COMPACTION:
            self._reparented = dict.fromkeys(line.kept_ids, index + 1)
            first = self._indexes.get(line.first_kept_id, _NO_PARENT) if line.first_kept_id else index
            if first == _NO_PARENT:
                self.self_contained = False
            elif self.kinds[first] is LOCAL:
                self._first_kept[index] = first
        elif kind is PROMPT or kind is REPLY or kind is RESULT:
            self._is_turn_complete = line.ends_turn and not line.calls
            for call in line.calls:
                self._open_calls[call] = index
            for call in line.answered_calls:
                self._open_calls.pop(call, None)
        if forks and not self._format.marks_rewinds and self._is_rewind(index, line):
            self._mark_rewound()

    def _is_rewind(self, index: int, line: Line) -> bool:
        """Return whether a line whose parent is not the leaf implies a rewind, in a format that does not mark rewinds.

        The agent treats the last line as the leaf, whichever program wrote it. After a line without an id it starts a
        second root, and after a duplicate of an earlier line it branches from that one.
        """
        is_corruption = line.foreign or line.parent in (None, self._duplicate_id)
        return not is_corruption and not self._missed_import(index, line)

    def _missed_import(self, index: int, line: Line) -> bool:
        """Return whether `line` may be from an agent that was already running at the time of the last import."""
        return 0 < self._import_end == index and (not self._old_leaves or line.parent in self._old_leaves)

    def _mark_rewound(self) -> None:
        """Find where the current turn forked from the chain, and mark the turns that it skipped as rewound."""
        fork, prompted = self._previous, False
        while fork != _NO_PARENT and not (prompted and self.kinds[fork] is REPLY):
            base = self._parents[fork]
            with_prompt = {base: False}  # the descendants of the base, and whether a prompt leads to each
            for index in range(base + 1, fork):
                if self._parents[index] in with_prompt and self.kinds[index] is not AUXILIARY:
                    with_prompt[index] = with_prompt[self._parents[index]] or self.kinds[index] is PROMPT
            if skipped := [i for i, has_prompt in with_prompt.items() if has_prompt and i not in self._rewound]:
                old_leaf = self._abandoned_leaves[fork] if self._abandoned_leaves.get(fork) in skipped else skipped[-1]
                self._rewound.update(index for index in self._list_ancestors(old_leaf) if index > base)
                return
            fork, prompted = base, prompted or self.kinds[fork] is PROMPT
        self.self_contained = False

    def _list_ancestors(self, index: int) -> list[int]:
        chain = []
        while index != _NO_PARENT:
            chain.append(index)
            index = self._parents[index]
        return chain

    def _compute_states(self) -> list[State]:
        kinds, parents, live = self.kinds, self._parents, State.LIVE
        leaf, descendants = self._tip, {self._tip}
        for index in range(self._extend_from, len(kinds)):
            if parents[index] in descendants:
                descendants.add(index)
                leaf = leaf if kinds[index] is AUXILIARY else index
        states = [State.BRANCH] * len(kinds)
        for index in self._list_ancestors(leaf):
            states[index] = live
        off_chain = [index for index, state in enumerate(states) if state is not live]
        rewound = self._filter_rewound(off_chain)
        attached: set[int] = set()
        for index in off_chain:
            kind, parent = kinds[index], parents[index]
            parent_state = live if parent == _NO_PARENT else states[parent]
            is_attached = kind is RESULT or kind is AUXILIARY or self._is_same_message(index, parent)
            if index in rewound or (parent_state is State.REWOUND and kind is not PROMPT):
                states[index] = State.REWOUND
            elif parent_state is live and (is_attached or (parent in attached and kind is NOTE)):
                states[index] = live
                attached.add(index)
            elif index < self._import_end:
                states[index] = State.DETACHED
        return states

    def _filter_rewound(self, off_chain: list[int]) -> set[int]:
        """Return the indexes of the rewound lines, except the ancestors of another window's prompts."""
        rewound = set(self._rewound)
        retained = {i for i in off_chain if i >= self._import_end and i not in rewound and self.kinds[i] is PROMPT}
        for index in reversed(off_chain):
            if index in retained:
                retained.add(self._parents[index])
        return rewound - retained
