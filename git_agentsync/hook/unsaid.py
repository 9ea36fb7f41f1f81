"""Have the next push say what a run in the background had to say, which nobody was there to hear."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from git_agentsync.state.clone import Clone
from git_agentsync.state.report import Problem, Report, Topic
from git_agentsync.sync.workspace import pending_of
from git_agentsync.util import fs
from git_agentsync.util.lock import LockTimeout
from git_agentsync.util.text import to_single_line

_FLAG = "unsaid"


def note(clone: Clone, report: Report) -> None:
    if report.notes or any(not problem.repeated for problem in report.problems.values()):
        notes = dict.fromkeys([*_notes(clone), *map(to_single_line, report.notes)])
        fs.write_file(clone.folder / _FLAG, "".join(f"{line}\n" for line in notes).encode())


def _notes(clone: Clone) -> list[str]:
    return fs.read_file(clone.folder / _FLAG).decode().splitlines()


@contextmanager
def telling(clone: Clone, report: Report) -> Iterator[None]:
    """Wrap a push. What it has put right becomes a note, and what still stands is said as if it were new."""
    earlier = {}
    if (flag := clone.folder / _FLAG).exists():
        with suppress(LockTimeout), pending_of(clone, report, clone.wait) as pending:
            earlier = dict(pending.problems)
            report.notes += _notes(clone)
            flag.unlink(missing_ok=True)
    yield
    if earlier:
        with suppress(LockTimeout), pending_of(clone, report, clone.wait) as pending:
            for subject, error in earlier.items():
                if subject in pending.problems:
                    report.problems[subject] = Problem(pending.problems[subject])
                elif subject[0] == Topic.REMOTE:
                    report.notes.append(f"a transfer in the background had failed: {error.cause}")
