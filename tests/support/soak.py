"""Random work through real git on three machines. A seed fixes the steps; ids and keys are still random.

After each step, git has not failed, the tree is clean, and no turn is lost or doubled. After a push and a pull, each
turn is on the other machine, or `status` names its session. In the end each machine has everything, and the
remote has no plaintext.
"""

import os
import random
import shutil
from collections import defaultdict

from git_agentsync.adapters import ADAPTERS
from tests.support.machines import PASSPHRASE
from tests.support.simulators import simulator

MODES = ("default", "commits", "ref", "separate", "branches")
WEIGHTS = {
    "chat": 26, "start": 4, "cleanup": 1.2, "deliver": 5,
    "commit": 10, "amend": 2, "partial": 1, "abort": 3, "revert": 1, "stash": 3, "reset": 3, "soft": 1,
    "branch": 3, "switch": 4, "merge": 2, "rebase": 3, "squash": 1, "pick": 1, "clean": 1, "gc": 1,
    "push": 10, "force": 1, "pull": 10, "fetch": 2,
    "add_worktree": 3, "remove_worktree": 3, "move": 2.5, "reclone": 1, "lose_caches": 2,
    "export": 4, "passwd": 0.6, "forget": 0.5, "prune": 0.5, "ignore": 1, "rollback": 1.5,
}  # fmt: skip
_HELD_BACK = ("another checkout", "retired key")  # `status` goes on saying these


class User:
    """One home, with its agents and checkouts."""

    def __init__(self, machine, agents):
        self.name, self.sims = machine.home.name, {agent: simulator(agent, machine.home) for agent in agents}
        for sim in self.sims.values():
            sim.install()
        machine.env["PATH"] += os.pathsep + str(machine.home / ".local/bin")  # the stand-ins for agents' programs
        machine.git("config", "--global", "agentsync.wait", "120")
        self.checkouts, self.former = [machine], []
        self.seen, self.ignored, self.declined = {}, set(), set()
        machine.user, machine.main = self, machine

    @property
    def clones(self):
        return [each for each in self.checkouts if each.main is each]

    def listed(self, folders):
        return {id: sim for sim in self.sims.values() for folder in folders for id in sim.listed(str(folder))}

    def turns(self, former_too=True):
        """Return the prompts of each session that an agent lists in a checkout, or where one was."""
        listed = self.listed([*(each.root for each in self.checkouts), *(self.former if former_too else ())])
        found = {id: [text for text in sim.model_sees(id) if text.startswith("SECRET")] for id, sim in listed.items()}
        assert all(len(each) == len(set(each)) for each in found.values()), f"{self.name} has doubled turns: {found}"
        return defaultdict(set, {id: set(each) for id, each in found.items()})


class Soak:
    """Each name in WEIGHTS is a method that takes one step in a checkout. What happens is printed."""

    def __init__(self, world, seed):
        self.world, self.random, self.mode = world, random.Random(seed), MODES[seed % len(MODES)]
        self.agents = self.random.sample(sorted(ADAPTERS), 2)
        self.step, self.passphrase, self.unlock_at, self.pruned_at = 0, PASSPHRASE, None, 0
        self.sessions, self.required, self.forgotten = [], defaultdict(set), set()
        self.remotes = [world.remote, *([world.bare("private.git")] if self.mode == "separate" else [])]
        self.unlock = ["--remote", self.remotes[1]] if self.mode == "separate" else []
        print(f"seed {seed}: {self.mode}, {self.agents}")
        if self.mode == "branches":
            world.refuse('[ "${ref#refs/heads/}" = "$ref" ]', "only branches")
        options = {"commits": ["--commits"], "ref": ["--ref"], "separate": ["--ref", *self.unlock]}
        office = world.first(*options.get(self.mode, []))
        office.wait_for_background()
        self.base = office.head()
        others = [world.join(name, unlock=self.unlock) for name in ("home", "laptop")]
        self.users = [User(machine, self.agents) for machine in (office, *others)]
        if seed % 2:
            second = office.at(office.home / "second")
            second.main = second
            office.user.checkouts.append(second)
            self._clone(second)

    @property
    def checkouts(self):
        return [each for user in self.users for each in user.checkouts]

    def run(self, steps):
        for self.step in range(1, steps + 1):
            checkout, (name,) = self.random.choice(self.checkouts), self.random.choices([*WEIGHTS], [*WEIGHTS.values()])
            self._log(checkout, name.upper())
            getattr(self, name)(checkout)
            self._check(checkout)
            if self.step == self.unlock_at:
                self._unlock_all()
        self._finish()

    # The agents

    def start(self, at):
        agent, prompt = self.random.choice(self.agents), f"SECRET{self.step}"
        self.sessions.append(session := at.user.sims[agent].start(str(at.root), prompt))
        self.required[session].add(prompt)
        self._log(at, f"{agent} {session} {prompt}")

    def chat(self, at):
        if not (session := self._any_session(at)):
            return self.start(at)
        at.user.listed([at.root])[session].turn(session, f"SECRET{self.step}")
        self.required[session] |= at.user.turns()[session]
        return self._log(at, f"{session} SECRET{self.step}")

    def cleanup(self, at):
        """The agent deletes a session, and with it the turns that no other machine has."""
        if session := self._any_session(at):
            others = (user.turns()[session] for user in self.users if user is not at.user)
            self.required[session] &= set().union(*others)
            at.user.listed([at.root])[session].delete(session)
            self._decline(at, session)

    # Commits

    def commit(self, at):
        self._edit(at)
        if self.random.random() < 0.3:
            self._git(at, "add -A")
        self._git(at, self.random.choice(["commit -qm w", "commit -qam w"]))

    def amend(self, at):
        if self._own_commits(at):
            self._edit(at)
            self._git(at, "commit -q --amend --no-edit --allow-empty")

    def partial(self, at):
        self._git(at, f"commit -qm w {self._edit(at)}")

    def abort(self, at):
        """A commit is given up in the editor, and then comes what people do next."""
        name = self._edit(at)
        self._git(at, self.random.choice(["commit -q", "commit -qa"]), may=["editor"])
        ways = ["reset -q --hard", "stash -q", "restore -SW .", f"rm -qf {name}", f"commit -qm w {name}"]
        for command in self.random.choice([*ways, "pull -q --rebase --autostash origin main;commit -qam w"]).split(";"):
            self._git(at, command)

    def revert(self, at):
        is_ours = self._own_commits(at) and at.git("log", "-1", "--format=%s").out == "w\n"
        if is_ours and at.git("diff", "--name-only", "HEAD~", "--", ":!.agent_sync").out:
            self._git(at, "revert --no-edit HEAD")

    def stash(self, at):
        self._edit(at)
        self._git(at, f"stash -q{self.random.choice(['', 'u', 'a'])}")
        self.random.choice([self.pull, self.switch, self.push])(at)
        self._git(at, "stash pop -q --index")
        self._git(at, "commit -qam w")

    def reset(self, at):
        goes_back = self._own_commits(at) > 1 and self.random.random() < 0.7
        self._git(at, f"reset -q --hard {'HEAD~' if goes_back else 'origin/main'}")

    def soft(self, at):
        if self._own_commits(at) > 1:
            self._git(at, f"reset -q {self.random.choice(['--soft', '--mixed'])} HEAD~")
            self._edit(at)
            self._git(at, "add -A")
            self._git(at, "commit -qm w")

    # Branches

    def branch(self, at):
        self._git(at, f"switch -qc b{self.step} --no-track {self._any_start()}")

    def switch(self, at):
        if free := self._free_branches(at):
            prefers_main = "main" in free and self.random.random() < 0.6
            self._git(at, f"switch -q {'main' if prefers_main else self.random.choice(free)}")

    def merge(self, at):
        self._git(at, f"merge -q --no-edit {self._any_branch(at)}")

    def rebase(self, at):
        self._git(at, f"rebase -q {self._any_branch(at)}")

    def squash(self, at):
        self._git(at, f"merge -q --squash {self._any_branch(at)}")
        self._git(at, "commit -qm squashed", may=["nothing to commit"])

    def pick(self, at):
        if commits := at.git("rev-list", "--no-merges", f"HEAD..{self._any_branch(at)}").out.split():
            self._git(at, f"cherry-pick --keep-redundant-commits {commits[0]}")

    def clean(self, at):
        self._git(at, "clean -qxfd")

    def gc(self, at):
        self._git(at, "reflog expire --expire=now --all")
        self._git(at, "gc -q --prune=now")

    # The remote

    def push(self, at, options="-q"):
        self._git(at, f"push {options}", may=["[rejected]", "holds the ignored"])

    def force(self, at):
        self.push(at, "-qf")

    def pull(self, at):
        is_tracking = at.git("rev-parse", "@{upstream}", status=None).returncode == 0
        how = self.random.choice(["--no-rebase", "--rebase", "--no-rebase --prune"])
        self._git(at, f"pull -q --no-edit {how} {'' if is_tracking and self.random.random() < 0.7 else 'origin main'}")

    def fetch(self, at):
        self._git(at, self.random.choice(["fetch -q", "fetch -q --all --prune"]))

    def deliver(self, at):
        """One machine pushes and another pulls. Whatever has not arrived then, `status` must name."""
        sender, receiver = at.user, self.random.choice([user for user in self.users if user is not at.user])
        self._unlock_all()
        for each in sender.clones:
            self.push(each)
        for each in receiver.clones:
            self.pull(each)
        self._require_delivered(sender, receiver)

    # Checkouts

    def add_worktree(self, at):
        if len(at.user.checkouts) < 4:
            added = at.at(at.home / f"trees/{self.step}")
            self._git(at, f"worktree add -q --no-track -b w{self.step}", added.root, self._any_start())
            at.user.checkouts.append(added)
            self.start(added)

    def remove_worktree(self, at):
        if worktrees := [each for each in self.checkouts if each.main is not each]:
            self._remove(self.random.choice(worktrees))

    def move(self, at):
        target = at.home / f"moved {self.step}"
        at.user.former.append(at.root)
        if at.main is at:
            at.root = at.root.rename(target)
            self._git(at, "worktree repair")
        else:
            self._git(at.main, "worktree move", at.root, target)
            at.root = target

    def reclone(self, at):
        for each in [each for each in at.user.checkouts if each.main is at.main and each is not at.main]:
            self._remove(each)
        shutil.rmtree(at.main.root, onerror=lambda remove, path, _: (os.chmod(path, 0o700), remove(path)))
        self._clone(at.main)

    def lose_caches(self, at):
        at.main.lose_caches()

    # Our commands

    def export(self, at):
        which = self.random.choice(["", "--all", self._any_session(at) or ""])
        self._git(at, f"agentsync export {which}", may=["ignored", "forgotten", "passphrase was changed", *_HELD_BACK])
        self.commit(at)

    def passwd(self, at):
        """The others hear of it late: they go on working, and unlock a few steps after."""
        self._unlock_all()
        new = f"another passphrase of some length {self.step}"
        self._git(at, "agentsync passwd", AGENTSYNC_NEW_PASSPHRASE=new)
        self.passphrase, self.unlock_at = new, self.step + self.random.randrange(1, 12)

    def forget(self, at):
        if session := self._any_session(at):
            self._git(at, f"agentsync forget -y {session}", may=["passphrase was changed"])
            self.forgotten.add(session)
            self.commit(at)

    def prune(self, at):
        self._git(at, "agentsync prune --older-than 0d -y", may=["passphrase was changed"])
        self.required.clear()
        self.pruned_at = self.step
        self.commit(at)

    def ignore(self, at):
        if at.user.ignored:
            self._unignore(at.user)
        elif session := self._any_session(at):
            self._git(at, f"agentsync ignore {session}")
            at.user.ignored.add(session)

    def rollback(self, at):
        session = self._any_session(at)
        if session and self._git(at, f"agentsync rollback -y {session}", may=["no import", "continued here"]):
            self._decline(at, session)

    # The checks

    def _check(self, at):
        if at in at.user.checkouts:
            assert (dirt := at.git("status", "--porcelain").out) == "", f"{at.root} is dirty:\n{dirt}"
        turns = at.user.turns()
        lost = {session: gone for session, seen in at.user.seen.items() if (gone := seen - turns[session])}
        assert not lost, f"{at.user.name} has lost {lost}"
        at.user.seen = turns

    def _require_delivered(self, sender, receiver):
        there, excused = receiver.turns(), self.forgotten | sender.ignored | receiver.ignored | receiver.declined
        for session, turns in sender.turns().items():
            is_pruned = all(int(turn.removeprefix("SECRET")) < self.pruned_at for turn in turns)
            if (
                session not in excused
                and not is_pruned
                and (missing := (turns & self.required[session]) - there[session])
            ):
                said = "".join(each.tool("status", "--json").out for each in sender.clones + receiver.clones)
                assert session[:13] in said, f"{receiver.name} lacks {missing} of {session}, in silence:\n{said}"

    def _finish(self):
        self._unlock_all()
        for user in self.users:
            self._unignore(user)
        clones = [each for user in self.users for each in user.clones]
        self._exchange(clones)
        self._exchange(clones)
        for user in self.users:
            for session in sorted(user.declined - self.forgotten):  # only the user can ask for these again
                self._git(user.clones[0], f"agentsync import {session}", may=["no session", "pruned"])
        self._exchange(clones)
        for user in self.users:
            turns = user.turns(former_too=False)
            missing = {id: lacks for id, said in self.required.items() if (lacks := said - turns[id])}
            for session in missing.keys() - self.forgotten:
                said = "".join(each.tool("status").out for each in clones)
                raise AssertionError(f"{user.name} does not list {missing[session]} of {session}:\n{said}")
        before = [self.world.refs(remote) for remote in self.remotes]
        self._exchange(clones)
        ours = [{(ref, tip) for ref, tip in refs.items() if "agentsync" in ref} for refs in before]
        assert all(each <= self.world.refs(remote).items() for each, remote in zip(ours, self.remotes, strict=True))
        stored = b"".join(map(self.world.everything, self.remotes))
        assert [word for word in ("SECRET", "STAYS-BEHIND", *self.sessions) if word.encode() in stored] == []

    # Helpers

    def _log(self, at, text):
        print(f"{self.step} {at.user.name}/{at.root.name}: {text}")

    def _git(self, at, command, *more, may=(), **env):
        """Run git, and return whether it succeeded. It may fail only by saying one of these."""
        env |= {"AGENTSYNC_PASSPHRASE": self.passphrase} if command.startswith("agentsync") else {}
        done = at.git(*command.split(), *more, status=None, env=env)
        ours = "".join(f"\n      {line}" for line in done.said.splitlines() if "agentsync:" in line)
        self._log(at, f"git {' '.join([command, *map(str, more)])} -> {done.returncode}{ours}")
        assert not done.returncode or any(text in done.said for text in may), f"git {command}:\n{done.said}"
        return not done.returncode

    def _exchange(self, clones):
        for each in clones:
            self._git(each, "pull -q --no-edit --no-rebase origin main")
            self._git(each, "push -q origin HEAD:main")
            self._check(each)

    def _clone(self, at):
        at.root.mkdir()
        self._git(at, "clone -q", self.world.remote.as_uri(), ".")
        self._git(at, "agentsync unlock", *self.unlock, may=_HELD_BACK)

    def _remove(self, worktree):
        self._git(worktree.main, "worktree remove", worktree.root)
        worktree.user.checkouts.remove(worktree)
        worktree.user.former.append(worktree.root)

    def _unlock_all(self):
        if self.unlock_at:
            self.unlock_at = None
            for each in (each for user in self.users for each in user.clones):
                self._git(each, "agentsync unlock", may=_HELD_BACK)

    def _unignore(self, user):
        while user.ignored:
            session = user.ignored.pop()
            for each in user.clones:
                self._git(each, f"agentsync ignore --undo {session}", may=["no session"])

    def _decline(self, at, session):
        at.user.seen.pop(session, None)
        at.user.declined.add(session)
        self._log(at, f"declined {session}")

    def _edit(self, at):
        at.git("add", at.write(name := f"f{self.step}", f"{self.step}\n"))
        return name

    def _own_commits(self, at):
        return int(at.git("rev-list", "--count", "--first-parent", f"{self.base}..HEAD").out)

    def _free_branches(self, at):
        unless_checked_out = "--format=%(if)%(worktreepath)%(then)%(else)%(refname:short)%(end)"
        return at.git("for-each-ref", unless_checked_out, "refs/heads").out.split()

    def _any_branch(self, at):
        return self.random.choice([*self._free_branches(at), "origin/main"])

    def _any_start(self):
        return self.random.choice(["HEAD", "HEAD", "origin/main", self.base])

    def _any_session(self, at):
        listed = at.user.listed([at.root])
        return self.random.choice([session for session in self.sessions if session in listed] or [None])
