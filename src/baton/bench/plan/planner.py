"""From a model, a trace and a number of workers to an estimate for each layout."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from statistics import fmean

from msgspec.structs import replace

from baton.bench.goodput import Summary, summarise
from baton.bench.plan.costs import Costs, fit, fit_error
from baton.bench.plan.hosts import Hosts
from baton.bench.plan.options import PlanOptions
from baton.bench.plan.search import MOST_SIMULATED_WORKERS, Estimates, WorkerMix, ranked, search, with_rates_scaled
from baton.bench.plan.simulation import Arrival, Deployment, simulate
from baton.bench.plan.timing import time_steps
from baton.bench.trace import TraceRequest, prompt_token_ids
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig, RouterConfig
from baton.core.slo import Slo
from baton.errors import SetupError
from baton.runtime import machine
from baton.sizing.devices import gpu_support_for, resolve
from baton.sizing.draft import as_served
from baton.sizing.model_files import open_served_checkpoint
from baton.sizing.sizes import Sizes, compute_sizes
from baton.text.tokenizer import Tokenizer

_PROMPT_TOKENS_PER_OUTPUT_TOKEN = 64  # that take as long to simulate
_USUAL_LAYOUTS = 12  # for the progress bar, since a search does not know its length
_POOR_FIT = 0.15
_STEADY_LIFETIMES = 3  # a trace shorter than this many request latencies never fills the workers


@dataclass(frozen=True)
class Plan:
    estimates: Estimates  # of fixed layouts
    self_tuned: tuple[WorkerMix, Summary]  # how `baton up --slo` would start, and what it would give
    hosts: Hosts
    costs: Costs
    notes: list[str]  # what was assumed, and what makes the estimates doubtful


def make_plan(
    config: EngineConfig,
    routing: RouterConfig,
    options: PlanOptions,
    chunk_sizes: Sequence[int],
    trace: Sequence[TraceRequest],
    slo: Slo,
    on_progress: Callable[[str, float], None],
) -> Plan:
    """`on_progress` is called with the current phase and the share of it that is done."""
    on_progress("loading the model", 0)
    checkpoint = open_served_checkpoint(config, is_served_here=False)
    gpu_support = gpu_support_for(config)
    config = resolve(config, checkpoint.stored_dtype, gpu_support)
    checkpoint = as_served(config, checkpoint)
    hosts = Hosts.of(config, options.workers, options.workers_per_host, machine.usable_cores(), len(gpu_support.gpus))
    config = replace(config, threads=hosts.threads)

    @cache
    def sizes_for(workers: int, chunk_tokens: int | None) -> Sizes:
        chunked = replace(config, chunked_prefill_size=chunk_tokens or config.chunked_prefill_size)
        return compute_sizes(chunked, checkpoint, min(workers, hosts.workers_per_host))

    usual = sizes_for(hosts.workers, None)
    chunk_sizes = sorted(set(chunk_sizes or (max(usual.chunk_tokens * each // 4, 1) for each in (1, 2, 4, 8))))
    simulated = hosts.workers if hosts.shared_cores else min(hosts.workers, MOST_SIMULATED_WORKERS)
    factor = hosts.workers / simulated
    arrivals = _sample(trace, checkpoint, options.sample_tokens, factor)
    # One worker has the same cores as several that share them.
    alone = [WorkerMix(0, 0, 1, size) for size in chunk_sizes] if hosts.shared_cores and simulated > 1 else []
    for size in chunk_sizes:  # before the runner takes memory
        sizes_for(hosts.workers, size)
    if all(len(prompt) + new > min(usual.context_length, usual.sequence_tokens) for _, prompt, new in arrivals):
        raise SetupError("no request of the trace fits the model's context and the KV pool; pass --scale-lengths")

    timings = time_steps(
        *(config, checkpoint, usual),
        context_tokens=round(fmean(len(prompt) + new / 2 for _, prompt, new in arrivals)),
        thread_counts=hosts.thread_counts(usual.threads),
        cores=hosts.cores,
        budget_s=options.measure_seconds,
        on_progress=lambda share: on_progress("measuring steps", share),
    )
    costs = Costs({count: fit(each) for count, each in timings.items()}, link_bytes_per_s=options.link_gbps * 1e9 / 8)
    tried: list[WorkerMix] = []

    def estimate(layout: WorkerMix) -> Summary:
        tried.append(layout)
        on_progress(f"simulating layout {len(tried)}", len(tried) / (len(tried) + _USUAL_LAYOUTS))
        sizes = sizes_for(round(len(layout.roles) * factor), layout.chunk_tokens)
        deployment = Deployment(
            layout.roles, replace(config, chunked_prefill_size=layout.chunk_tokens), sizes, routing, hosts.shared_cores
        )
        return with_rates_scaled(summarise(simulate(deployment, costs, arrivals), slo), factor)

    estimates = {layout: estimate(layout) for layout in alone}
    estimates |= {
        each.scaled_to(hosts.workers): found for each, found in search(simulated, chunk_sizes, estimate).items()
    }

    on_progress("simulating --slo", 0.99)
    halves = WorkerMix.usual(simulated, usual.chunk_tokens)
    tuning = Deployment(halves.roles, config, usual, replace(routing, slo=str(slo)), hosts.shared_cores)
    self_tuned = with_rates_scaled(summarise(simulate(tuning, costs, arrivals), slo), factor)

    notes = [str(hosts)]
    if factor > 1:
        notes.append(f"{simulated} workers were simulated at 1/{factor:.3g} of the arrival rate, and scaled up.")
    if len(arrivals) < len(trace):
        sample = f"The first {len(arrivals):,} of {len(trace):,} requests"
        span_s = trace[len(arrivals) - 1].arrival_s
        notes.append(f"{sample}, which arrive over {span_s:,.1f} s, were simulated; see --sample-tokens.")
    if (error := max(fit_error(costs.by_threads[count], each) for count, each in timings.items())) > _POOR_FIT:
        notes.append(f"The step costs fit their timings only to {error:.0%}. Was the machine busy?")
    notes += _doubts(estimates[ranked(estimates)[0]], costs, arrivals)
    return Plan(estimates, (WorkerMix.usual(hosts.workers, usual.chunk_tokens), self_tuned), hosts, costs, notes)


def _sample(trace: Sequence[TraceRequest], checkpoint: Checkpoint, tokens: int, stretch: float) -> list[Arrival]:
    """The trace's start. Slowing it down keeps its bursts and shared prefixes, which leaving requests out would not."""
    weights = (each.output_tokens + each.prompt_tokens / _PROMPT_TOKENS_PER_OUTPUT_TOKEN for each in trace[:tokens])
    sample = trace[: max(bisect_right(list(accumulate(weights)), tokens), 1)]
    tokenizer = Tokenizer(checkpoint.path) if any(each.text for each in sample) else None

    def prompt(request: TraceRequest) -> list[int]:
        if tokenizer and request.text:
            return tokenizer.encode([request.text], add_special_tokens=True)[0]
        return prompt_token_ids(request, seed=0)

    return [Arrival(each.arrival_s * stretch, prompt(each), each.output_tokens) for each in sample]


def _doubts(best: Summary, costs: Costs, arrivals: Sequence[Arrival]) -> list[str]:
    doubts = []
    if 0 < arrivals[-1].time_s * 1000 < _STEADY_LIFETIMES * best.end_to_end_ms.get("p50", 0):
        doubts.append(
            "The arrivals are over within a few requests' time, so this is a burst or an overload and not a steady "
            "load. For a steady one, raise --sample-tokens or --num-prompts, or lower --request-rate."
        )
    if best.output_tokens_per_s * costs.router_token_s > 1:
        doubts.append(
            f"One router passes on about {1 / costs.router_token_s:,.0f} tokens a second, which these figures leave "
            "out. This load needs several, each started with `baton route`."
        )
    return doubts
