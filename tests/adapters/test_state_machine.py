"""Three machines work on one session, and push and pull, in any order. Nothing is lost or doubled."""

import itertools
import random
from contextlib import nullcontext, suppress

import pytest

from git_agentsync.adapters import ADAPTERS
from git_agentsync.errors import AgentsyncError, Deferred
from tests.support.in_memory import Station


class ThreeMachines:
    steps = ("chat", "begin_turn", "compact", "rewind", "delete", "rollback", "prune", "push", "pull", "restore")
    steps += ("lose_cache",)

    def __init__(self, agent, folder):
        hub = {}
        self.stations = [
            Station(agent, folder / name, folder / f"{name}-project", hub, offset)
            for name, offset in (("a", 0), ("b", 3600), ("c", -86400))
        ]
        for station in self.stations:
            station.sim.install()
        self.numbers = itertools.count()
        self.session = self.stations[0].sim.start(self.stations[0].root, "base")
        self.said, self.sent = {"base"}, set()
        self.summaries = {}  # a summary's text: the prompts that it stands for
        self.known = [{"base"}, set(), set()]  # what each machine's model must see
        self.rewound = set()  # these stay only if another machine has built on them
        self.halves = set()  # the prompts whose reply may come later
        self.running = {}  # by machine, the prompt of a turn that has not ended
        self.before_import = {}  # by machine, what the model saw before an import that nothing has followed
        self.declining = set()  # the machines that a plain pull need not bring up to date
        self.is_pruned = self.was_deleted = False
        self.settle()

    def sees(self, machine):
        station = self.stations[machine]
        is_resumable = machine not in self.running and self.session in station.sim.listed(station.root)
        return station.sim.model_sees(self.session) if is_resumable else []

    def understood(self, machine):
        if machine in self.running:  # checked when the turn ends
            return self.known[machine]
        seen = self.sees(machine)
        assert len(seen) == len(set(seen))
        prompts = self.said.intersection(seen)
        assert all(seen[seen.index(prompt) + 1] == f"re: {prompt}" for prompt in prompts - self.halves)
        return prompts.union(*(self.summaries.get(text, ()) for text in seen))

    def is_idle(self, machine):
        return bool(self.known[machine]) and machine not in self.running

    def new_prompt(self, machine):
        self.said.add(prompt := f"prompt {next(self.numbers)}")
        self.known[machine].add(prompt)
        self.before_import.pop(machine, None)
        return prompt

    def chat(self, machine):
        if machine in self.running:
            self.stations[machine].sim.end_turn(self.session, self.running.pop(machine))
        elif self.is_idle(machine):
            self.stations[machine].sim.turn(self.session, self.new_prompt(machine))

    def begin_turn(self, machine):
        if self.is_idle(machine):
            self.running[machine] = prompt = self.new_prompt(machine)
            self.halves.add(prompt)
            self.stations[machine].sim.begin_turn(self.session, prompt)

    def compact(self, machine):
        if self.is_idle(machine):
            summary = f"summary {next(self.numbers)}"
            self.summaries[summary] = self.understood(machine)
            self.before_import.pop(machine, None)
            self.stations[machine].sim.compact(self.session, summary)

    def rewind(self, machine):
        seen = self.sees(machine) if self.is_idle(machine) else []
        if len(seen) > 2 and seen[-1] == f"re: {seen[-2]}":
            self.rewound.add(seen[-2])
            self.stations[machine].sim.rewind(self.session, self.new_prompt(machine))
            assert self.sees(machine)[:-2] == seen[:-2]

    def delete(self, machine):
        if self.is_idle(machine):
            self.stations[machine].sim.delete(self.session)
            self.was_deleted = True
            self.decline(machine)

    def rollback(self, machine):
        """It brings back exactly what was there before the import. It is refused once the session has gone on."""
        if not self.is_idle(machine):
            return
        if machine in self.before_import and not self.is_pruned:
            self.stations[machine].rollback(self.session)
            assert self.sees(machine) == self.before_import[machine]
            self.decline(machine)
        elif machine not in self.before_import:
            with pytest.raises(AgentsyncError):
                self.stations[machine].rollback(self.session)

    def decline(self, machine):
        self.known[machine] = self.understood(machine)
        self.before_import.pop(machine, None)
        self.declining.add(machine)

    def prune(self, machine):
        if self.stations[machine].graph(self.session).live:
            self.stations[machine].prune(self.session)
            self.is_pruned = True

    def push(self, machine):
        self.stations[machine].push()
        self.sent |= self.known[machine]

    def pull(self, machine, restore=False):
        station, seen = self.stations[machine], self.sees(machine)
        may_wait, imports = self.is_pruned or machine in self.running, len(station.journals)
        with suppress(Deferred) if may_wait else nullcontext():
            station.pull(restore=restore)
        if len(station.journals) > imports:
            self.before_import[machine] = seen
        if not may_wait and (restore or machine not in self.declining):
            self.known[machine] |= self.sent
            self.declining.discard(machine)
        self.known[machine] |= self.understood(machine)

    def restore(self, machine):
        self.pull(machine, restore=True)

    def lose_cache(self, machine):
        self.stations[machine].lose_cache()

    def every_model_has_all_that_reached_its_machine(self):
        for machine, known in enumerate(self.known):
            assert self.understood(machine) - self.rewound == known - self.rewound

    def settle(self):
        for machine in range(3):
            self.push(machine)
        for machine in range(3):
            self.pull(machine, restore=True)

    def play(self, seed):
        """Take 30 steps of some of the kinds. Hypothesis would draw other ones whenever another module is loaded."""
        choices = random.Random(seed)
        kinds = choices.sample(self.steps, choices.randint(5, len(self.steps)))
        for _ in range(30):
            step, machine = choices.choice(kinds), choices.randrange(3)
            print(f"{step}({machine})")
            getattr(self, step)(machine)
            self.every_model_has_all_that_reached_its_machine()
        for machine in list(self.running):
            self.chat(machine)
        self.converge()

    def converge(self):
        if self.is_pruned:  # a session comes back from the machines that go on with it
            self.settle()
            for machine in range(3):
                self.chat(machine)
            self.settle()
        wanted = set().union(*self.known, () if self.is_pruned else self.sent) - self.rewound
        if not wanted:
            return
        self.settle()
        if self.was_deleted:  # ZCode only hides a session, so it comes back with the turns that it had not sent
            self.settle()
        understood = [self.understood(machine) for machine in range(3)]
        assert understood[0] == understood[1] == understood[2] >= wanted
        seen = self.sees(0)
        assert all(f"re: {prompt}" in seen[seen.index(prompt) :] for prompt in wanted.intersection(seen) - self.cut())
        assert [station.push() for station in self.stations] == [0, 0, 0]
        held = [[(r.stream, r.id, r.digest) for r in each.records(self.session)] for each in self.stations]
        assert held[0] == held[1] == held[2]

    def cut(self):
        """Return the prompts whose reply may have been deleted or summed up before it left its machine."""
        return self.halves if self.summaries or self.was_deleted else set()


@pytest.mark.parametrize("agent", sorted(ADAPTERS))
@pytest.mark.parametrize("seed", range(15))
@pytest.mark.sample(3)
def test_three_machines_converge(agent, seed, tmp_path, monkeypatch):
    world = ThreeMachines(agent, tmp_path)
    if agent == "pi":  # only its process shows that a turn is running
        running = property(lambda _: [(1, world.stations[machine].root) for machine in world.running])
        monkeypatch.setattr("git_agentsync.adapters.pi.store.PiStore._processes", running)
    world.play(seed)
