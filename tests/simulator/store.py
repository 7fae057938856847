"""A store that all workers share. Copies take time, and the pool is read and written only when they end."""

from functools import partial

from baton.core.step import NO_PAGE
from baton.core.tiers import Load, Lookup
from tests.simulator.model import GARBAGE


class FakeStore:
    def __init__(self, cluster):
        self.cluster = cluster
        self.records = {}  # (key, is a state page) -> values
        self.fault_rate = 0.0  # of pages that are lost or damaged, and of waits that are given up
        self.loaded_pages = 0

    def carry_out(self, worker, effect):
        work = self._look if isinstance(effect, Lookup) else self._load if isinstance(effect, Load) else self._save
        self._later(worker, work, effect)

    def _later(self, worker, work, *arguments):
        self.cluster.clock.after(self.cluster.delay(), lambda: worker.is_dead or work(worker, *arguments))

    def _fails(self):
        return self.cluster.rng.random() < self.fault_rate

    def _look(self, worker, look):
        answers = [[(key, is_state) in self.records for key in look.keys] for is_state in (False, True)]
        if self._fails():
            worker.handle(worker.core.tiers.give_up, look.ticket, 0)
        self._later(worker, lambda _: worker.handle(worker.core.tiers.on_found, look.ticket, *answers))

    def _load(self, worker, load, first=0):
        """In two halves, between which its request may give up."""
        end = len(load.keys) if first else self.cluster.rng.randint(1, len(load.keys))
        good = end
        for index, key, is_state, memory in self._places(worker, load):
            if first <= index < end:
                if self._fails():
                    self.records.pop((key, is_state), None)
                memory[:] = self.records.get((key, is_state), [GARBAGE] * len(memory))
                good = good if (key, is_state) in self.records else min(good, index)
        if good == end < len(load.keys):
            if self._fails():
                worker.handle(worker.core.tiers.give_up, load.ticket, good)
            self._later(worker, partial(self._load, first=end), load)
        else:
            self.loaded_pages += good
            worker.handle(worker.core.tiers.on_loaded, load.ticket, good)

    def _save(self, worker, save):
        for _, key, is_state, memory in self._places(worker, save):
            if not self._fails():
                assert self.records.setdefault((key, is_state), memory.copy()) == memory, "a key has two values"
        worker.handle(worker.core.tiers.on_saved, save.ticket)

    @staticmethod
    def _places(worker, copy):
        for index, (key, page, state_page) in enumerate(zip(copy.keys, copy.pages, copy.state_pages, strict=True)):
            if page != NO_PAGE:
                yield index, key, False, worker.runner.pages[page]
            if state_page != NO_PAGE:
                yield index, key, True, worker.runner.state_pages[state_page]
