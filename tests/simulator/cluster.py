"""Real cores on a fake clock and network. Page ownership is checked after every event."""

from collections import defaultdict, deque
from functools import partial
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from baton.bench.plan.clock import Clock
from baton.core.costs import CostShape, StepCosts
from baton.core.handoff.protocol import CloseReceiveRegion, OpenReceiveRegion, Room, Send, SendPages
from baton.core.pages import PagePool
from baton.core.request import Failure, Output
from baton.core.speculation.draft_head import HeadDrafter
from baton.core.speculation.draft_model import DraftLimits, DraftModel
from baton.core.speculation.speculator import SpeculationLimits, Speculator
from baton.core.state_pages import StatePool, StateShape
from baton.core.step import PENDING_MASK, DraftStep, StepMasks
from baton.core.tiers import Load, Lookup, Save, Tiers
from baton.core.worker import Core
from tests.simulator.model import VOCAB_SIZE, FakeMatcher, FakeRunner
from tests.simulator.store import FakeStore

COST_SHAPE = CostShape(free_rows=30)


class Drafting(NamedTuple):
    """A worker's speculation. With pages it has a draft model, which is the model itself apart from its errors."""

    limits: SpeculationLimits
    page_count: int = 0
    state_shape: StateShape | None = None
    error_rate: float = 0
    context_tokens: int = 10**6
    has_head: bool = False  # in place of the draft model


class Link:
    """One connection between a decode and a prefill worker: ordered each way, until it breaks."""

    def __init__(self, name, decode, prefill):
        self.name = name
        self.ends = (decode, prefill)
        self.other = {decode: prefill, prefill: decode}
        self.last_arrival = {decode: 0.0, prefill: 0.0}
        self.broken = False
        self.noticed_by = set()


class Worker:
    def __init__(
        self,
        cluster,
        page_count,
        page_size,
        limits,
        caching=True,
        state_shape=None,
        state_count=0,
        write_policy=None,
        drafting=None,
    ):
        self.cluster = cluster
        self.clock = cluster.clock
        self.settings = (page_count, page_size, limits, caching, state_shape, state_count, write_policy, drafting)
        self.is_dead = False
        states = state_shape and StatePool(state_shape, state_count)
        pool = PagePool(page_count, page_size, caching=caching, states=states)
        tiers = Tiers(pool, write_policy) if write_policy and caching else None
        costs = StepCosts(COST_SHAPE)
        speculator = drafting and Speculator(drafting.limits, costs, self._make_drafter(drafting, pool))
        self.core = Core(pool, limits, VOCAB_SIZE, tiers, speculator, costs)
        self.runner = FakeRunner(
            page_count,
            page_size,
            state_shape,
            state_count,
            lambda plan: plan.is_for_draft_head and self._errs(drafting),
        )
        self.plans = []
        self.regions = {}
        self.ends = defaultdict(list)  # request id -> its outputs and failure
        self._draft_busy_until = 0.0
        self._steps, self._masks = deque(), deque()
        self._is_stalled = False  # the oldest step has run as far as sampling

    def _errs(self, drafting):
        return self.cluster.rng.random() < drafting.error_rate

    def _make_drafter(self, drafting, pool):
        page_size = pool.page_size
        if drafting.has_head:
            return HeadDrafter(pool, VOCAB_SIZE, drafting.limits.max_rows)
        if not drafting.page_count:
            return None
        pools = drafting.page_count, page_size, drafting.state_shape, drafting.page_count
        self.draft_runner = FakeRunner(*pools, lambda plan: self._errs(drafting))
        states = drafting.state_shape and StatePool(drafting.state_shape, drafting.page_count)
        pool = PagePool(drafting.page_count, page_size, states=states)
        return DraftModel(pool, DraftLimits(VOCAB_SIZE, drafting.context_tokens, 16))

    def handle(self, event, *arguments):
        if self.is_dead:
            return
        event(*arguments)
        while plan := self.core.plan_step(self.clock.now_s):
            self.plans.append(plan)
            self._submit(plan)
        for effect in self.core.take_effects():
            self._carry_out(effect)
        self.core.check_ownership()
        self.core.check_leaks()

    def timed(self, event, *arguments):
        self.handle(event, *arguments, self.clock.now_s)

    def notice_break(self, link):
        if self not in link.noticed_by:
            link.noticed_by.add(self)
            self.timed(self.core.peer_lost, link.name, "the link broke")

    def with_matcher(self, request):
        return replace(request, constraint=FakeMatcher(self)) if request.constraint else request

    def _submit(self, plan):
        self._steps.append(plan)
        if len(self._steps) == 1:
            self.clock.after(self.cluster.step_delay(plan), self._end_step)

    def _end_step(self):
        plan = self._steps[0]
        has_pending_masks = any(row.allowed == PENDING_MASK for row in plan.sample_rows)
        self._is_stalled = has_pending_masks and not self._masks
        if self._is_stalled:
            self.clock.after(self.cluster.delay(), partial(self.handle, self.core.give_up_masks))
            return
        result = self.runner.run(self._steps.popleft(), self._masks.popleft() if has_pending_masks else ())
        if self._steps:
            self.clock.after(self.cluster.step_delay(self._steps[0]), self._end_step)
        if plan.is_for_draft_head:
            self.handle(self.core.finish_draft_step, result, self.cluster.seconds_for(plan) / 30)
        else:
            self.handle(self.core.finish_step, result, self.cluster.seconds_for(plan))

    def _run_draft_step(self, plan):
        self.handle(self.core.finish_draft_step, self.draft_runner.run(plan), self.cluster.seconds_for(plan) / 30)

    def _carry_out(self, effect):
        match effect:
            case Output() | Failure():
                self.ends[effect.request_id].append(effect)
                if client := self.cluster.clients.get(effect.request_id):
                    self.clock.after(0, partial(client, self, effect))
            case StepMasks():
                self._masks.append(effect.masks)
                if self._is_stalled:
                    self._is_stalled = False
                    self.clock.after(0, self._end_step)
            case DraftStep() if effect.plan.is_for_draft_head:
                self._submit(effect.plan)
            case DraftStep():
                self._draft_busy_until = max(self._draft_busy_until, self.clock.now_s) + self.cluster.delay()
                self.clock.at(self._draft_busy_until, partial(self._run_draft_step, effect.plan))
            case Lookup() | Load() | Save():
                self.cluster.store.carry_out(self, effect)
            case Send():
                self._send(self.cluster.links[effect.peer], effect.message)
            case SendPages():
                self.clock.after(self.cluster.delay(), partial(self._write_pages, effect))
            case OpenReceiveRegion():
                pages, state_pages = self.runner.pages, self.runner.state_pages
                region = [pages[page] for page in effect.pages] + [state_pages[page] for page in effect.state_pages]
                self.regions[effect.transfer] = region
            case CloseReceiveRegion():  # as with a remote write, pages go on landing for a while
                self.clock.after(self.cluster.delay(), partial(self._close_region, effect.transfer))

    def _send(self, link, message):
        receiver = link.other[self]

        def deliver():
            if not link.broken:
                receiver.timed(receiver.core.peer_message, link.name, message)

        link.last_arrival[receiver] = max(link.last_arrival[receiver], self.clock.now_s + self.cluster.delay())
        self.clock.at(link.last_arrival[receiver], deliver)

    def _write_pages(self, effect):
        link = self.cluster.links[effect.transfer.peer]
        receiver = link.other[self]
        if not self.is_dead and (region := receiver.regions.get(effect.transfer)) is not None:
            for place, page in enumerate(effect.pages, effect.region_page):
                region[place][:] = (self.runner.state_pages if effect.are_state_pages else self.runner.pages)[page]
        if link.broken:
            self.notice_break(link)
        self.handle(self.core.pages_sent, effect.ticket)

    def _close_region(self, transfer):
        del self.regions[transfer]
        self.handle(self.core.region_closed, transfer)


class Cluster:
    def __init__(self, rng):
        self.rng = rng
        self.row_s = 0.0001
        self.clock = Clock()
        self.workers = []
        self.links = {}
        self.store = FakeStore(self)
        self.clients = {}  # request id -> who hears its outputs
        self._rooms = count()

    def delay(self):
        """Mostly short, now and then long enough to reorder many events."""
        return self.rng.expovariate(100) * (20 if self.rng.random() < 0.05 else 1)

    def step_delay(self, plan):
        return self.delay()

    def mask_delay(self):
        return self.delay()

    def seconds_for(self, plan):
        """What the core is told that a step took."""
        return 0.01 + self.row_s * plan.rows

    def add_worker(self, *arguments, **options):
        self.workers.append(Worker(self, *arguments, **options))
        return self.workers[-1]

    def link(self, decode, prefill):
        for link in self.links.values():
            if link.ends == (decode, prefill) and decode not in link.noticed_by:
                return link
        link = Link(f"link{len(self.links)}", decode, prefill)
        if decode.is_dead or prefill.is_dead:
            self.break_link(link)
        return self.links.setdefault(link.name, link)

    def break_link(self, link):
        link.broken = True
        for worker in link.other:
            self.clock.after(self.delay(), partial(worker.notice_break, link))

    def restart(self, worker):
        """Its memory and requests are gone. Its peers find out some time later."""
        worker.is_dead = True
        for link in self.links.values():
            if worker in link.other:
                self.break_link(link)
        self.workers[self.workers.index(worker)] = successor = Worker(self, *worker.settings)
        return successor

    def submit(self, request, worker):
        worker.handle(worker.core.submit, worker.with_matcher(request))

    def submit_split(self, request, prefill, decode, refuser=None):
        """Give both workers the request, as a router does: at about the same time, in either order."""
        room = Room(next(self._rooms))

        def reach_prefill():
            if refuser is prefill:
                prefill.timed(prefill.core.refuse_prefill, room, "refused", 400)
            else:
                prefill.timed(prefill.core.submit_prefill, prefill.with_matcher(request), room)

        def reach_decode():
            peer = self.link(decode, prefill).name
            if refuser is decode:
                decode.handle(decode.core.refuse_decode, peer, room, "refused", 400)
            else:
                decode.timed(decode.core.submit_decode, decode.with_matcher(request), peer, room)

        self.clock.after(self.delay(), reach_prefill)
        self.clock.after(self.delay(), reach_decode)

    def expire(self, after_s):
        for worker in self.workers:
            self.clock.after(after_s, partial(worker.timed, worker.core.expire))
        self.clock.run()
