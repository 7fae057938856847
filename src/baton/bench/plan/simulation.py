"""A router and its workers on a fake clock. The cores and the routing are real, and only the time is made up."""

import math
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from baton.bench.goodput import Outcome
from baton.bench.plan.clock import Clock
from baton.bench.plan.costs import Costs
from baton.config import EngineConfig, Role, RouterConfig
from baton.core.costs import StepWork
from baton.core.handoff.protocol import CloseReceiveRegion, Room, Send, SendPages
from baton.core.request import Failure, Output, Request
from baton.core.step import USUAL_CORE_WEIGHT, Sampling, StepPlan, StepResult
from baton.router.fleet.affinity import Affinity, prompt_chunks
from baton.router.fleet.fleet import Fleet, PlacementQuery
from baton.router.fleet.roles import RoleBalancer
from baton.router.fleet.worker_handle import WorkerHandle
from baton.router.fleet.workload import PlacedRequest, WorkerSpeed
from baton.sizing.core_factory import make_core
from baton.sizing.sizes import Sizes

_MESSAGE_S = 0.5e-3  # from one worker's event loop to another's
_VOCAB_SIZE = 1  # every token that is made is 0


class Arrival(NamedTuple):
    time_s: float
    prompt: Sequence[int]
    output_tokens: int


@dataclass(frozen=True)
class Deployment:
    roles: Sequence[Role]
    config: EngineConfig
    sizes: Sizes
    routing: RouterConfig
    shared_cores: int | None  # that the router and all workers run on; None where each has its own


def simulate(deployment: Deployment, costs: Costs, arrivals: Sequence[Arrival]) -> list[Outcome]:
    return SimulatedCluster(deployment, costs).replay(arrivals)


@dataclass(eq=False)
class _SimulatedStep:
    work: StepWork
    other_cpu_s: float  # what Python and the router take from the same cores meanwhile
    least_s: float  # what the worker's one event loop needs for it, however many cores there are
    on_end: Callable[[], None]
    weight: int
    share_left: float = 1.0
    whole_s: float = 0.0  # at its present share of the cores


class _Processor:
    """Cores that are divided among the steps that run on them, as in csrc/core_share.h. Or one GPU."""

    def __init__(self, clock: Clock, costs: Costs, cores: int, threads: int) -> None:
        self._clock = clock
        self._costs = costs
        self._cores = cores
        self._threads = threads
        self._steps: list[_SimulatedStep] = []
        self._updated_s = 0.0
        self._changes = 0

    def start(self, step: _SimulatedStep) -> None:
        self._catch_up()
        self._steps.append(step)
        self._share_out()

    def _catch_up(self) -> None:
        for step in self._steps:
            step.share_left -= (self._clock.now_s - self._updated_s) / step.whole_s
        self._updated_s = self._clock.now_s

    def _share_out(self) -> None:
        self._changes += 1
        if not self._steps:
            return
        spare_cores, weights = max(self._cores - len(self._steps), 0), sum(step.weight for step in self._steps)
        for step in self._steps:
            cores = min(self._cores / len(self._steps), 1) + spare_cores * step.weight / weights
            computing_s = self._costs.step_s(step.work, min(cores, self._threads))
            step.whole_s = max(computing_s + step.other_cpu_s / cores, step.least_s)
        first = min(self._steps, key=lambda step: step.share_left * step.whole_s)
        self._clock.after(max(first.share_left, 0) * first.whole_s, partial(self._end, first, self._changes))

    def _end(self, step: _SimulatedStep, changes: int) -> None:
        if changes == self._changes:  # or the shares have changed, and with them the time
            self._catch_up()
            self._steps.remove(step)
            self._share_out()
            step.on_end()


@dataclass
class _SimulatedRequest:
    arrival: Arrival
    token_times_s: list[float] = field(default_factory=list)
    failure: str | None = "it never ended"
    ended_s: float = 0.0
    placed: PlacedRequest | None = None

    def outcome(self) -> Outcome:
        time_s, prompt, output_tokens = self.arrival
        failed_s = self.ended_s if self.failure else 0.0
        return Outcome(time_s, len(prompt), output_tokens, self.token_times_s, self.failure, failed_s)


class _Worker:
    def __init__(self, cluster: "SimulatedCluster", name: str, role: Role, processor: _Processor) -> None:
        deployment = cluster.deployment
        self.name = name
        self.core = make_core(deployment.config, deployment.sizes, _VOCAB_SIZE)
        self.worker_handle = WorkerHandle(f"http://{name}", role)  # nothing connects to it
        self.worker_handle.problem, self.worker_handle.has_been_probed = None, True
        self.worker_handle.affinity = Affinity(deployment.sizes.pool_tokens)
        self.worker_handle.info.max_total_tokens = deployment.sizes.pool_tokens
        self.calls: dict[str, _SimulatedRequest] = {}  # those that it answers
        self.owed_cpu_s = 0.0  # spent on requests and pages, by which its next step is longer
        self._cluster = cluster
        self._clock = cluster.clock
        self._costs = cluster.costs
        self._processor = processor
        self._queued: deque[StepPlan] = deque()
        self._is_stepping = False
        self._link_free_s = self._step_started_s = 0.0

    def handle(self, event: Callable[..., None], *arguments: object) -> None:
        """What `EngineLoop` does after an event."""
        event(*arguments)
        while plan := self.core.plan_step(self._clock.now_s):
            self._queued.append(plan)
        if self._queued and not self._is_stepping:
            self._start(self._queued.popleft())
        for effect in self.core.take_effects():
            if isinstance(effect, Output | Failure):
                self._report(effect)
            elif isinstance(effect, Send):
                self._clock.after(_MESSAGE_S, partial(self._cluster.workers[effect.peer].receive, self.name, effect))
            elif isinstance(effect, SendPages):
                self._send_pages(effect)
            elif isinstance(effect, CloseReceiveRegion):
                self._clock.after(0, partial(self.handle, self.core.region_closed, effect.transfer))

    def receive(self, peer: str, sent: Send) -> None:
        self.handle(self.core.peer_message, peer, sent.message, self._clock.now_s)

    def report(self) -> None:
        """What a health check does."""
        sizes, shared_cores = self._cluster.deployment.sizes, self._cluster.deployment.shared_cores
        self.worker_handle.workload.speed = WorkerSpeed(
            self.core.costs.report(),
            sizes.chunk_tokens,
            kv_bytes_per_token=sizes.layout.page_bytes // sizes.layout.page_size,
            shared_cores="host" if shared_cores else None,
        )

    def _start(self, plan: StepPlan) -> None:
        costs, deployment, work = self._costs, self._cluster.deployment, StepWork.of(plan)
        python_s = costs.python_step_s + costs.python_token_s * work.sample_rows
        wakes_router = deployment.shared_cores and work.sample_rows
        router_s = costs.router_step_s + costs.router_token_s * work.sample_rows if wakes_router else 0.0
        other_cpu_s = python_s + router_s + self.owed_cpu_s if deployment.config.device == "cpu" else 0.0
        self._is_stepping, self.owed_cpu_s, self._step_started_s = True, 0.0, self._clock.now_s
        on_end, weight = partial(self._finish, work.sample_rows), plan.core_weight or USUAL_CORE_WEIGHT
        self._processor.start(_SimulatedStep(work, other_cpu_s, python_s, on_end, weight))

    def _finish(self, sample_rows: int) -> None:
        self._is_stepping = False
        result = StepResult([0] * sample_rows, [None] * sample_rows)
        self.handle(self.core.finish_step, result, self._clock.now_s - self._step_started_s)

    def _report(self, effect: Output | Failure) -> None:
        call = self.calls.get(effect.request_id)
        if call and call.placed and isinstance(effect, Output):
            call.token_times_s.append(self._clock.now_s)
            call.placed.note_token(self._clock.now_s)
        if isinstance(effect, Failure) or effect.finish:
            self.worker_handle.in_flight -= 1
            if call and call.placed:
                call.placed.end(self._clock.now_s)
                call.failure, call.ended_s = effect.message if isinstance(effect, Failure) else None, self._clock.now_s

    def _send_pages(self, effect: SendPages) -> None:
        deployment, now_s = self._cluster.deployment, self._clock.now_s
        layout = deployment.sizes.layout
        size_bytes = len(effect.pages) * (layout.state_bytes if effect.are_state_pages else layout.page_bytes)
        copy_s = size_bytes / self._costs.link_bytes_per_s
        if deployment.shared_cores:  # there, the link is a copy in memory
            self._cluster.workers[effect.transfer.peer].owed_cpu_s += copy_s
        self._link_free_s = max(self._link_free_s, now_s) + copy_s
        sent = partial(self.handle, self.core.pages_sent, effect.ticket)
        self._clock.after(self._link_free_s - now_s + _MESSAGE_S, sent)


class SimulatedCluster:
    def __init__(self, deployment: Deployment, costs: Costs) -> None:
        self.deployment = deployment
        self.costs = costs
        self.clock = Clock()
        threads, shared_cores = deployment.sizes.threads, deployment.shared_cores
        shared = _Processor(self.clock, costs, shared_cores, threads) if shared_cores else None
        self.workers: dict[str, _Worker] = {}
        for number, role in enumerate(deployment.roles):
            name, processor = f"{role}{number}", shared or _Processor(self.clock, costs, threads, threads)
            self.workers[name] = _Worker(self, name, role, processor)
        self._fleet = Fleet([worker.worker_handle for worker in self.workers.values()], deployment.routing)
        self._fleet.review()  # puts the workers in rotation
        self._balancer = RoleBalancer.of(deployment.routing)
        self.role_changes: list[tuple[float, str, Role]] = []

    def replay(self, arrivals: Sequence[Arrival]) -> list[Outcome]:
        calls = [_SimulatedRequest(arrival) for arrival in arrivals]
        for number, call in enumerate(calls):
            self.clock.after(call.arrival.time_s + self.costs.request_s, partial(self._route, number, call))
        for second in range(math.ceil(max((each.time_s for each in arrivals), default=0) + 1)):
            self.clock.after(second, self._check_health)
        self.clock.run()
        return [call.outcome() for call in calls]

    def _check_health(self) -> None:
        for worker in self.workers.values():
            worker.report()
        for handle, role in self._balancer.review(self._fleet.workers, self.clock.now_s) if self._balancer else ():
            handle.role = role
            self.role_changes.append((self.clock.now_s, handle.host, role))

    def _route(self, number: int, call: _SimulatedRequest) -> None:
        _, prompt, output_tokens = call.arrival
        sizes, now_s = self.deployment.sizes, self.clock.now_s
        if len(prompt) + output_tokens > min(sizes.context_length, sizes.sequence_tokens):
            call.failure = "longer than the context or the KV pool"
            return
        request = Request(
            id=str(number),
            prompt=array("i", prompt),
            max_new_tokens=output_tokens,
            sampling=Sampling(0),
            slo=self._fleet.slo,
            arrival_s=call.arrival.time_s,
        )
        query = PlacementQuery(prompt_chunks({"prompt": prompt}), tokens=len(prompt), arrival_s=call.arrival.time_s)
        decision = self._fleet.place(query, now_s)
        assert decision is not None
        placement, threshold_tokens, call.placed = decision
        call.placed.start(now_s)
        generator = self._accept(placement.generator)
        generator.calls[request.id] = call
        is_short = threshold_tokens is not None and generator.core.can_prefill([request], threshold_tokens)
        if placement.prefill is None or is_short:
            generator.handle(generator.core.submit, request)
            return
        prefill, room = self._accept(placement.prefill), Room(number)

        def split() -> None:
            prefill.handle(prefill.core.submit_prefill, request, room, self.clock.now_s)
            generator.handle(generator.core.submit_decode, request, prefill.name, room, self.clock.now_s)

        self.clock.after(self.costs.request_s, split)

    def _accept(self, worker_handle: WorkerHandle) -> _Worker:
        worker = self.workers[worker_handle.host]
        worker_handle.in_flight += 1
        worker.owed_cpu_s += self.costs.request_s
        return worker
