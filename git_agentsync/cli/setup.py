"""init, unlock, lock, passwd and uninstall."""

from collections.abc import Iterator

import click

from git_agentsync.cli import global_setup, prompts
from git_agentsync.cli.agents import offer_autosync
from git_agentsync.cli.running import say_imported, tell, unlocked_clone
from git_agentsync.console import format_count
from git_agentsync.engine import SyncEngine
from git_agentsync.errors import AgentsyncError, Deferred
from git_agentsync.git import commits
from git_agentsync.git.urls import redact_url
from git_agentsync.install import joining, modes
from git_agentsync.install.modes import Mode
from git_agentsync.install.opening import open_clone
from git_agentsync.install.setup import Setup
from git_agentsync.state.clone import Clone
from git_agentsync.state.jobs import JobKind
from git_agentsync.state.report import Report
from git_agentsync.sync.workspace import opened

IN_COMMITS = {
    Mode.REF: "Commits get nothing.",
    Mode.DEFAULT: "Commits get only what you `git agentsync export`.",
    Mode.COMMITS: "Each commit also gets the sessions that gained a turn, under .agent_sync/.",
}
remote_option = click.option("--remote", metavar="NAME-OR-URL", help="Where sessions go, if not to the code's remote.")
same_project_option = click.option(
    "--same-project", is_flag=True, help="With --remote: join a project there whose address or first commit differs."
)
global_option = click.option(
    "-g", "--global", "everywhere", is_flag=True, help="For all repositories under some folders."
)
folders_argument = click.argument("folders", metavar="[FOLDER]...", nargs=-1, type=click.Path(file_okay=False))


class _Questions:
    def __init__(self, clone: Clone, report: Report, same_project: bool = False) -> None:
        self._clone, self._report, self._same_project = clone, report, same_project

    def attempts(self, required: bool) -> Iterator[str]:
        return prompts.passphrase_attempts(required)

    def new_passphrase(self) -> str:
        return prompts.new_passphrase(*([prompts.NEW_PASSPHRASE] if self._clone.keyring else []), prompts.PASSPHRASE)

    def is_same_project(self, difference: str) -> bool:
        found = f"That repository has the sessions of a project with {difference}."
        if self._same_project or prompts.offer(f"{found} Is it this project?"):
            return True
        self._report.notes.append(
            f"{found} They are left alone; if it is this project, add --same-project to `unlock`."
        )
        return False


@click.command(short_help="Set this project up, or all of yours.")
@global_option
@folders_argument
@click.option("--commits", "in_commits", is_flag=True, help="Also put sessions into each commit, encrypted.")
@click.option("--ref", "ref_only", is_flag=True, help="Use only a ref: no commit, and no file in the project.")
@remote_option
@same_project_option
@click.option("--no-commit", is_flag=True, help="Stage the set-up instead of committing it.")
@click.option("--new-key", is_flag=True, help="Make a key although there is one: for a teammate, or a lost passphrase.")
def init(
    everywhere: bool,
    folders: tuple[str, ...],
    in_commits: bool,
    ref_only: bool,
    remote: str | None,
    same_project: bool,
    no_commit: bool,
    new_key: bool,
) -> None:
    """Set this project up, with a new passphrase. Sessions then travel with each push, on a ref of their own.

    It makes one commit, of a key file and a few lines for .gitattributes and .gitignore. With --ref it makes none.

    Where the project has a key already, this unlocks it. In a clone that is set up, it switches between plain init,
    --commits and --ref.

    With -g, one passphrase and one private repository, named with --remote, serve every repository under the FOLDERs,
    later clones included.
    """
    if _is_global(everywhere, folders, in_commits or same_project or no_commit or new_key):
        global_setup.set_up(remote, folders, may_create=True)
        return
    if in_commits and ref_only:
        raise click.UsageError("--commits does not go with --ref")
    clone, report = open_clone(), Report()
    _require_not_member(clone)
    mode = Mode.REF if ref_only else Mode.COMMITS if in_commits else Mode.DEFAULT
    was_unlocked, was_separate = bool(clone.keyring), clone.is_separate
    if not ref_only and (remote or was_unlocked):
        modes.require_files_possible(clone, remote)
    setup = Setup(clone, report, _Questions(clone, report, same_project), remote, own_ref=ref_only)
    is_joining = setup.keys_exist and not was_unlocked and not new_key
    switching = not is_joining or mode != Mode.DEFAULT
    if switching and not ref_only:
        modes.require_files_possible(clone, remote)
        mode = _confirm_mode(clone, report, mode)
    if switching and mode != Mode.REF and not no_commit:
        commits.require_can_commit(clone.repo)
    if is_joining:
        setup.unlock()
        clone.keyring.get_current_id()
    elif new_key or not was_unlocked:
        setup.create()
    else:
        setup.refresh()
    if switching and modes.switch(clone, report, mode, commit=not no_commit):
        removal = "Committed the removal of the session files. History keeps their ciphertext."
        click.echo(removal if mode == Mode.REF else "Committed the set-up.")
    elif switching and mode != Mode.REF:
        click.echo("Staged the set-up." if no_commit else "The set-up is committed.")
    if was_unlocked and clone.is_separate and not was_separate:
        report.notes.append(
            "run `git agentsync unlock --remote URL` in your other clones; the old remote keeps what it has"
        )
    _say_what_goes(clone, report, knows_mode=switching or modes.current(clone) != Mode.REF)


def _is_global(everywhere: bool, folders: tuple[str, ...], has_other_options: bool) -> bool:
    if (folders and not everywhere) or (everywhere and has_other_options):
        raise click.UsageError("folders need -g, and -g goes only with --remote")
    return everywhere


def _require_not_member(clone: Clone) -> None:
    if global_setup.is_member(clone):
        raise AgentsyncError(
            "this clone is set up already, by `init -g`",
            "to give it a set-up of its own, run `git agentsync uninstall` here first",
        )


def _confirm_mode(clone: Clone, report: Report, mode: Mode) -> Mode:
    """Offer --ref before anything is committed to a history that others share."""
    if modes.current(clone) != Mode.REF or not modes.has_other_authors(clone.repo):
        return mode
    if not prompts.at_terminal():
        report.notes.append("this history has other authors; `git agentsync init --ref` takes the set-up out of it")
    question = "This history has other authors. Keep the set-up out of it, and use only a ref (--ref)?"
    return Mode.REF if prompts.offer(question, default=mode == Mode.DEFAULT) else mode


@click.command(short_help="Set up another clone or machine, and import.")
@global_option
@folders_argument
@remote_option
@same_project_option
def unlock(everywhere: bool, folders: tuple[str, ...], remote: str | None, same_project: bool) -> None:
    """Set this clone up and import its sessions. It asks for the passphrase unless this machine has the key.

    With -g, it does so for every repository under the FOLDERs, from the repository that `init -g` was given.
    """
    if _is_global(everywhere, folders, same_project):
        global_setup.set_up(remote, folders, may_create=False)
        return
    clone, report = open_clone(), Report()
    if remote:
        _require_not_member(clone)
    try:
        if remote or not global_setup.unlock_member(clone, report, same_project):
            Setup(clone, report, _Questions(clone, report, same_project), remote).unlock()
        clone.keyring.get_current_id()  # an earlier passphrase opens only what was written before the change
    except AgentsyncError:
        tell(Report(notes=report.notes))
        raise
    click.echo("Unlocked.")
    _say_what_goes(clone, report, knows_mode=modes.current(clone) != Mode.REF)


def _say_what_goes(clone: Clone, report: Report, knows_mode: bool = True) -> None:
    """Say what travels from now on. A clone that has yet to pull the set-up cannot tell what its commits will get."""
    say_imported(report)
    with opened(clone, report, read_only=True) as workspace:
        new = [
            each
            for each in workspace.exporter.due()
            if each.session.conversation
            and not (each.id in workspace.user.forgotten or workspace.vault.get_graph(each.id).live)
        ]
        doubtful = sum(bool(workspace.project.doubt(each)) for each in new)
    where = f"on a ref at {redact_url(clone.remote_name)}" if clone.remote_name else "once there is a remote"
    click.echo(f"Sessions travel encrypted with each push, {where}.")
    if knows_mode:
        click.echo(IN_COMMITS[modes.current(clone)])
    if len(new) > doubtful:
        click.echo(f"{format_count(len(new) - doubtful, 'session')} from the last 7 days will go, and all new ones.")
        click.echo("See them with `git agentsync sessions`; keep one back with `git agentsync ignore ID`.")
    if doubtful:
        report.notes.append(
            f"held back, as perhaps another project's: {format_count(doubtful, 'session')}; see `git agentsync status`"
        )
    offer_autosync()
    tell(report, tolerated=Deferred)


@click.command(short_help="Forget the key in this clone.")
def lock() -> None:
    """Forget the key in this clone, and turn its files back into ciphertext."""
    clone = open_clone()
    if not clone.hook_files.folder.is_dir():
        clone.require_unlocked()
    is_member = global_setup.is_member(clone)
    holders = joining.leave(clone, report := Report(), lock_only=True)
    click.echo("Locked. The agents' own copies of the sessions are untouched.")
    if is_member:
        click.echo("This machine can still make the key, until `git agentsync uninstall -g`.")
    _say_who_has_the_key(report, holders)


def _say_who_has_the_key(report: Report, holders: list[str]) -> None:
    report.notes += [
        f"another clone on this machine still uses the key: {each}; run `lock` there too" for each in holders
    ]
    tell(report)


@click.command(short_help="Change the passphrase and the key.")
@global_option
def passwd(everywhere: bool) -> None:
    """Change the passphrase, and with it the key that encrypts from now on.

    With -g, or in a clone that `init -g` covers, it does so for every project of that set-up.
    """
    if everywhere or global_setup.is_member(open_clone()):
        global_setup.change_passphrase()
        return
    report = Report()
    clone = unlocked_clone(report)
    setup = Setup(clone, report, _Questions(clone, report))
    if setup.has_global_key:
        raise AgentsyncError(
            "this project shares its passphrase with others", "run `git agentsync passwd -g` where `unlock -g` was run"
        )
    with opened(clone, report):
        clone.keyring.get_current_id()  # a key that was retired elsewhere cannot name a successor
    setup.create()
    click.echo("Changed. The old passphrase still opens what was written until now, and nothing after.")
    click.echo("Run `git agentsync unlock` in your other clones once they have pulled.")
    SyncEngine(clone, report).run(JobKind.PUSH)
    tell(report, tolerated=Deferred)


@click.command(short_help="Take the tool out of this clone.")
@global_option
def uninstall(everywhere: bool) -> None:
    """Remove the hooks, the filter and the key from this clone, leaving only ciphertext. -g undoes `init -g`."""
    if everywhere:
        global_setup.uninstall()
        return
    clone = open_clone()
    was_set_up = clone.hook_files.folder.is_dir()
    holders = joining.leave(clone, report := Report(), lock_only=False)
    if not was_set_up:
        click.echo("This clone was not set up.")
        return
    click.echo("Removed from this clone. Commits and the remote keep their ciphertext, and the agents their sessions.")
    click.echo("If you turned autosync on, it stays on for your other projects until `git agentsync autosync off`.")
    _say_who_has_the_key(report, holders)
