"""Expected errors. Each has a cause and a next step, and never quotes a key or a transcript."""

RETRY_HINT = "it is tried again at the next pull, push or `git agentsync sync`"


class AgentsyncError(Exception):
    """An expected failure. `cause` describes it, and `hint` names the next step."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause)
        self.cause, self.hint = cause, hint


class Deferred(AgentsyncError):
    """The work cannot be done now. Nothing was changed, and a later run tries again."""


def remove_retry_hint(error: AgentsyncError) -> AgentsyncError:
    """Replace RETRY_HINT in `error.hint`, in place, for work that is not retried: a rollback, conversion or file."""
    error.hint = error.hint.replace(RETRY_HINT, "run this command again")
    return error


class ConcurrentWrite(Deferred):
    """The session changed after its update was planned."""

    def __init__(self, agent: str = "the agent") -> None:
        super().__init__(f"{agent} wrote to the session meanwhile", RETRY_HINT)


class NotInstalled(Deferred):
    """The agent has no store on this machine."""


class DeadlineExceeded(Deferred):
    """The deadline has passed. `process` is the PID of a git transfer left running, and `log` its output file."""

    def __init__(self, process: int = 0, log: str = "") -> None:
        super().__init__("the work goes on in the background", "`git agentsync status` shows what waits")
        self.process, self.log = process, log


class Damaged(AgentsyncError):
    """Stored data is malformed or fails authentication."""

    def __init__(self, cause: str, hint: str = "get an intact copy from the machine that wrote it") -> None:
        super().__init__(cause, hint)


class TooNew(AgentsyncError):
    """The data has a format version that this release does not know."""

    def __init__(self, subject: str, version: int) -> None:
        super().__init__(
            f"{subject} has format version {version}, which is too new for this release", "upgrade git-agentsync"
        )


class UnknownLayout(AgentsyncError):
    """An agent keeps sessions in a way that this release cannot read or write."""

    def __init__(self, subject: str, hint: str = "upgrade git-agentsync, or ignore the session") -> None:
        super().__init__(f"{subject} has a layout that this release does not know", hint)


class Locked(AgentsyncError):
    """The required key is not unlocked in this clone."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "run `git agentsync unlock` with the current passphrase")
