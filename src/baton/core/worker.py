"""The entry point of the core: a scheduler, and the prefill and decode sides of KV handoffs.

A request runs here from start to end, or is prefilled here for a decode worker, or is decoded here after a prefill
worker has sent its KV. All three share the one scheduler.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from msgspec.structs import replace

from baton.core.costs import CostShape, StepCosts
from baton.core.handoff.protocol import Cancel, Effect, Join, Message, Reserve, Room, Transfer
from baton.core.handoff.receiver import HandoffReceiver
from baton.core.handoff.sender import HandoffSender
from baton.core.pages import OwnershipError, PagePool
from baton.core.request import NON_FINITE, Failure, MilestoneReached, Output, Request
from baton.core.scheduler import Scheduler, SchedulerLimits
from baton.core.sequence import Sequence
from baton.core.speculation.speculator import Speculator
from baton.core.step import DraftStep, StepMasks, StepPlan, StepResult
from baton.core.tiers import TierEffect, Tiers

CoreEffect = Effect | TierEffect | DraftStep | StepMasks
# While paused, no step is planned. Running requests either keep their pages or are retracted.
Pause = Literal["in_place", "retract"]

_NON_FINITE_MESSAGE = (
    "the model's hidden state or logits for this request are not finite (NaN or infinity); "
    "check the weights, and if the server has --dtype float16, use bfloat16"
)


@dataclass(frozen=True)
class CoreStats:
    running_requests: int
    waiting_requests: int
    waiting_tokens: int
    retracted_requests: int
    is_paused: bool
    is_full: bool  # requests wait for pages, for a place in the batch, or for time in a step
    sending_handoffs: int
    reserved_sends: int  # sending handoffs for which the decode worker has allocated pages
    receiving_handoffs: int
    reserved_receives: int
    steps_in_flight: int
    tier_copies: int
    used_pages: int
    cached_pages: int
    total_pages: int
    used_tail_pages: int
    total_tail_pages: int
    computed_tokens: int  # summed over all steps so far, without rejected drafts
    verifications: int  # times that a step checked a sequence's drafts
    drafted_tokens: int
    accepted_tokens: int
    retractions: int
    non_finite_requests: int


def sum_stats(replica_stats: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Sum the stats of data-parallel replicas."""
    totals = Counter[str]()
    for stats in replica_stats:
        totals.update(stats)
    return {**totals, "is_paused": bool(totals["is_paused"]), "is_full": bool(totals["is_full"])}


class Core:
    """A replica's state machine. Feed it events, ask for steps until it has none, then carry out its effects.

    Every submitted request ends in exactly one finishing `Output` or one `Failure`.
    """

    def __init__(
        self,
        pool: PagePool,
        limits: SchedulerLimits,
        vocab_size: int,
        tiers: Tiers | None = None,
        speculator: Speculator | None = None,
        costs: StepCosts | None = None,
    ) -> None:
        """A speculator must have the same `costs`."""
        self.costs = costs or StepCosts(CostShape())
        self.tiers = tiers
        self._speculator = speculator
        self._pool = pool
        self._effects: list[Effect] = []
        self._masks: list[StepMasks] = []
        self._scheduler = Scheduler(pool, limits, self.costs, tiers, speculator)
        self._sender = HandoffSender(self._scheduler, pool, self._effects)
        self._receiver = HandoffReceiver(self._scheduler, pool, self._effects, vocab_size)
        self._pause: Pause | None = None
        self._non_finite_requests = 0

    # Requests

    def submit(self, request: Request) -> None:
        self._scheduler.add(Sequence(request))

    def submit_prefill(self, request: Request, room: Room, now: float) -> None:
        """Compute the prompt for the decode worker that joins `room`, and stop after one token."""
        self._sender.submit(request, room, now)

    def submit_decode(self, request: Request, peer: str, room: Room, now: float) -> None:
        """Get the prompt's KV and the first token from `peer`, and go on from there."""
        self._receiver.submit(Sequence(request, awaits_peer=True), peer, room, now)

    def refuse_prefill(self, room: Room, message: str, status: int, now: float) -> None:
        self._sender.refuse(room, message, status, now)

    def refuse_decode(self, peer: str, room: Room, message: str, status: int) -> None:
        self._receiver.refuse(peer, room, message, status)

    def abort(self, request_id: str, message: str, status: int, now: float) -> None:
        """End a request at any stage. Does nothing if it has already ended."""
        if request_id in self._sender:
            self._sender.abort(request_id, message, status, now)
        elif request_id in self._receiver:
            self._receiver.abort(request_id, message, status)
        elif sequence := self._scheduler.find(request_id):
            self._scheduler.remove(sequence)
            self._effects.append(Failure(request_id, message, status))

    def can_prefill(self, requests: Iterable[Request], max_tokens: int) -> bool:
        return self._scheduler.can_prefill((Sequence(replace(each, constraint=None)) for each in requests), max_tokens)

    def cached_tokens(self, request: Request) -> int:
        return self._scheduler.cached_tokens(Sequence(replace(request, constraint=None)))

    def unstarted_requests(self) -> list[str]:
        """The ids of requests for which no worker has computed anything yet, so that any weights may serve them."""
        fresh = (each.request for each in self._scheduler.waiting if not (each.retractions or each.awaits_peer))
        return [request.id for request in fresh if not (request.earlier_output or request.id in self._sender)]

    def set_pause(self, pause: Pause | None) -> None:
        self._pause = pause
        self._scheduler.is_paused = pause is not None

    def flush_cache(self) -> bool:
        """Empty the prefix cache, unless a request is using it or about to."""
        stats = self.stats()
        if stats.used_pages or stats.tier_copies or (stats.waiting_requests and not stats.is_paused):
            return False
        self._pool.flush()
        if self._speculator:
            self._speculator.flush()
        return True

    # Peers

    def peer_message(self, peer: str, message: Message, now: float) -> None:
        match message:
            case Join():
                self._sender.on_join(peer, message, now)
            case Reserve():
                self._sender.on_reserve(peer, message, now)
            case Cancel():  # a connection carries handoffs one way, so only one side knows this peer
                self._sender.on_cancel(peer, message, now)
                self._receiver.on_message(peer, message)
            case _:
                self._receiver.on_message(peer, message)

    def peer_lost(self, peer: str, reason: str, now: float) -> None:
        self._sender.peer_lost(peer, reason, now)
        self._receiver.peer_lost(peer, reason)

    def pages_sent(self, ticket: int) -> None:
        """Report that a `SendPages` has ended. If it failed, call `peer_lost` first."""
        self._sender.pages_sent(ticket)

    def region_closed(self, transfer: Transfer) -> None:
        self._receiver.region_closed(transfer)

    def expire(self, now: float) -> None:
        self._sender.expire(now)
        self._receiver.expire(now)

    # Steps and effects

    def poll_grammars(self) -> None:
        """Passes on the outputs and masks that were waiting for grammars."""
        self._effects += self._scheduler.release_outputs()
        if masks := self._scheduler.take_masks():
            self._masks.append(masks)

    def give_up_masks(self) -> None:
        """Call this when `step_awaits_masks` has held for too long."""
        self._scheduler.give_up_masks()

    def plan_step(self, now_s: float = 0.0) -> StepPlan | None:
        self.poll_grammars()
        while True:
            for sequence in self._scheduler.admit(now_s):
                self._effects.append(MilestoneReached(sequence.request.id, "admitted"))
                if sequence.awaits_peer:
                    self._receiver.on_admitted(sequence)
                else:
                    self._on_progress(sequence, None)  # a cached prefix can be sent at once
            plan = self._scheduler.plan_step(now_s)
            if plan is not None or not self._make_room():
                return plan

    def finish_step(self, result: StepResult, seconds: float | None = None) -> None:
        """`seconds` is how long the step took, if that is known."""
        if result.non_finite_rows:  # these end first, so that the step's KV is neither cached nor handed off
            for sequence in self._scheduler.non_finite_sequences(result):
                self._non_finite_requests += 1
                # A running handoff is already paired, so the abort sets no deadline and `now` is unused.
                self.abort(sequence.request.id, _NON_FINITE_MESSAGE, NON_FINITE, now=0.0)
        self._scheduler.finish_step(result, seconds, self._on_progress)

    def finish_draft_step(self, result: StepResult, seconds: float | None = None) -> None:
        self._scheduler.finish_draft_step(result, seconds)

    def take_effects(self) -> list[CoreEffect]:
        effects: list[CoreEffect] = [*self._masks, *self._effects]
        self._masks.clear()
        self._effects.clear()
        if self.tiers:
            effects += self.tiers.effects
            self.tiers.effects.clear()
        if self._speculator:
            effects += self._speculator.effects
            self._speculator.effects.clear()
        return effects

    # Statistics and invariants

    @property
    def steps_in_flight(self) -> int:
        return self._scheduler.steps_in_flight

    @property
    def awaits_masks(self) -> bool:
        return self._scheduler.awaits_masks

    @property
    def step_awaits_masks(self) -> bool:
        return self._scheduler.step_awaits_masks

    @property
    def is_full(self) -> bool:
        return self._scheduler.is_full

    @property
    def is_idle(self) -> bool:
        scheduler = self._scheduler
        has_requests = scheduler.running or scheduler.waiting or self._sender or self._receiver
        return not (has_requests or self.steps_in_flight or self.tier_copies)

    @property
    def tier_copies(self) -> int:
        return self.tiers.copies if self.tiers else 0

    def stats(self) -> CoreStats:
        scheduler, pool = self._scheduler, self._pool
        return CoreStats(
            running_requests=len(scheduler.running),
            waiting_requests=len(scheduler.waiting),
            waiting_tokens=sum(len(sequence.tokens) for sequence in scheduler.waiting),
            retracted_requests=sum(sequence.retractions > 0 for sequence in scheduler.waiting),
            is_paused=scheduler.is_paused,
            is_full=scheduler.is_full,
            sending_handoffs=len(self._sender),
            receiving_handoffs=len(self._receiver),
            reserved_sends=self._sender.reserved,
            reserved_receives=self._receiver.reserved,
            steps_in_flight=scheduler.steps_in_flight,
            tier_copies=self.tier_copies,
            used_pages=pool.page_count - pool.available_pages,
            cached_pages=pool.cached_pages,
            total_pages=pool.page_count,
            used_tail_pages=pool.used_state_pages,
            total_tail_pages=pool.states.page_count if pool.states else 0,
            computed_tokens=scheduler.computed_tokens,
            verifications=scheduler.draft_counts.steps,
            drafted_tokens=scheduler.draft_counts.drafted_tokens,
            accepted_tokens=scheduler.draft_counts.accepted_tokens,
            retractions=scheduler.retractions,
            non_finite_requests=self._non_finite_requests,
        )

    def check_leaks(self) -> None:
        """Raise if an idle core still holds pages. It takes constant time, so a worker calls it whenever it idles."""
        pool = self._pool
        if self.is_idle and (held_pages := pool.page_count - pool.available_pages + pool.used_state_pages):
            raise OwnershipError(f"{held_pages} KV pages are still held at idle")

    def check_ownership(self) -> None:
        holds = chain(self._scheduler.holds(), self._sender.holds(), self._receiver.holds())
        if self._speculator and (drafter := self._speculator.model):
            if drafter.pool is self._pool:
                holds = chain(holds, drafter.holds())
            else:
                drafter.pool.check(drafter.holds())
        if self.tiers:
            self._pool.check(chain(holds, self.tiers.holds()), list(self.tiers.saving()))
        else:
            self._pool.check(holds)

    def _make_room(self) -> bool:
        """Free pages when no step can be planned, by retracting or aborting a request. Returns whether it did."""
        if self._pause == "in_place" or self.steps_in_flight:
            return False
        if self.tiers and self.tiers.holds_pages and not self._pause:  # the copies will release those pages
            return False
        if self._scheduler.retract():
            return True
        # Two workers that swap roles can deadlock: each holds pages for KV from the other, whose prefill waits for
        # pages. Failing one incoming handoff breaks the cycle.
        blocks_peer = self._sender.reserved and any(each.request.id in self._sender for each in self._scheduler.waiting)
        running = self._scheduler.running  # one that awaits no peer is waiting for its grammar, and will go on
        if self._pause or not blocks_peer or not running or not all(each.awaits_peer for each in running):
            return False
        self._receiver.abort(running[-1].request.id, "the decode worker is changing its role", 503)
        return True

    def _on_progress(self, sequence: Sequence, output: Output | None) -> None:
        if sequence.request.id in self._sender:
            if output is not None:
                self._effects.append(MilestoneReached(sequence.request.id, "computed"))
            self._sender.on_progress(sequence, output)
        elif output is not None:
            self._effects.append(output)
