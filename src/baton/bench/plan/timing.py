"""Times steps on the real runner, alone and beside a busy neighbour."""

import itertools
import select
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from random import Random
from statistics import fmean

import numpy as np

from baton.backends import Runner
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.core.costs import StepWork
from baton.core.request import Request
from baton.core.step import Sampling, StepPlan, StepResult
from baton.engine.ranks.rank import Assignment
from baton.errors import SetupError
from baton.sizing.core_factory import make_core
from baton.sizing.sizes import Sizes

Timings = dict[StepWork, float]  # in seconds

_BATCH_TOKENS_PER_ROW = 48  # the KV of all sequences of a timed batch, for each row that a step may have
_MOST_CONTEXT_TOKENS = 4096
_LEAST_TIMING_S = 0.03  # a shorter step is repeated, so that waking the threads is a small part
_MOST_REPEATS = 16
_PLAIN_BYTE = 0x3C  # repeated, it is an ordinary number in every type of the pool


def time_steps(
    config: EngineConfig,
    checkpoint: Checkpoint,
    sizes: Sizes,
    context_tokens: int,
    thread_counts: Sequence[int],
    cores: int,
    budget_s: float,
    on_progress: Callable[[float], None],
) -> dict[int, Timings]:
    """At each thread count. Cores that it leaves over are kept busy, since neighbours share memory and caches."""
    pool_tokens = min(sizes.pool_tokens, max(_BATCH_TOKENS_PER_ROW * sizes.chunk_tokens, 2 * _MOST_CONTEXT_TOKENS))
    sizes = replace(sizes, pool=replace(sizes.pool, page_count=pool_tokens // config.page_size))
    plans = _sample_plans(config, sizes, checkpoint.vocab_size, context_tokens)
    samples_s: dict[int, dict[StepWork, list[float]]] = {count: defaultdict(list) for count in thread_counts}
    with ExitStack() as stack:

        def open_runner(threads: int) -> Runner:
            return stack.enter_context(closing(_load(config, checkpoint, replace(sizes, threads=threads))))

        most = max(thread_counts)
        first = open_runner(most)
        # Beside a busy neighbour the first has half the cores, so that count needs no runner of its own.
        runners = {count: first if count in (most, cores // 2) else open_runner(count) for count in thread_counts}
        is_crowded = config.backend == "cpu" and min(thread_counts) <= cores // 2
        neighbour = _Neighbour(open_runner(cores // 2), plans[0], config.watchdog_timeout) if is_crowded else None
        for runner in set(runners.values()):  # a GPU compiles kernels for each new shape
            for plan in plans if config.device == "cuda" else plans[:1]:
                _run(runner, plan, 1, None, config.watchdog_timeout)

        started_s = time.monotonic()
        for rounds in itertools.count(1):  # interleaved, since a machine's speed drifts
            for count, runner in runners.items():
                beside = neighbour if count <= cores // 2 else None
                for plan in plans:
                    found_s = samples_s[count][StepWork.of(plan)]
                    repeats = min(int(_LEAST_TIMING_S / found_s[-1]) + 1, _MOST_REPEATS) if found_s else 1
                    found_s.append(_run(runner, plan, repeats, beside, config.watchdog_timeout))
                    on_progress(min((time.monotonic() - started_s) / budget_s, 1))
                if beside:
                    beside.rest()
            if (time.monotonic() - started_s) * (rounds + 0.5) / rounds > budget_s:
                break
    # The mean, since slow steps delay a queue too and a median would hide them.
    return {count: {work: fmean(found) for work, found in each.items()} for count, each in samples_s.items()}


class _Neighbour:
    """A runner that always has a step queued."""

    def __init__(self, runner: Runner, plan: StepPlan, timeout_s: float) -> None:
        self.runner = runner
        self._plan = plan
        self._timeout_s = timeout_s
        self._steps_in_flight = 0

    def keep_busy(self) -> None:
        self._steps_in_flight -= len(self.runner.collect())
        while self._steps_in_flight < 2:
            self.runner.submit(self._plan)
            self._steps_in_flight += 1

    def rest(self) -> None:
        while self._steps_in_flight:
            _wait([self.runner], self._timeout_s)
            self._steps_in_flight -= len(self.runner.collect())


def _run(runner: Runner, plan: StepPlan, repeats: int, neighbour: _Neighbour | None, timeout_s: float) -> float:
    """The mean time of the step, with two in flight as in a worker."""
    started_s, submitted, finished = time.perf_counter(), 0, 0
    while finished < repeats:
        if neighbour:
            neighbour.keep_busy()
        while submitted < min(finished + 2, repeats):
            runner.submit(plan)
            submitted += 1
        _wait([runner, neighbour.runner] if neighbour else [runner], timeout_s)
        finished += len(runner.collect())
    return (time.perf_counter() - started_s) / repeats


def _wait(runners: Sequence[Runner], timeout_s: float) -> None:
    if not select.select(runners, [], [], timeout_s)[0]:
        raise SetupError(f"a step has run for over {timeout_s:g} s; plan for a smaller model or on a faster machine")


def _load(config: EngineConfig, checkpoint: Checkpoint, sizes: Sizes) -> Runner:
    pool, shard = sizes.pool, sizes.parallelism.shards()[0]
    runner = Assignment.of(shard, config, sizes).load(checkpoint, checkpoint.reader())
    if isinstance(runner.pool, memoryview):  # memory that was never written is one page of zeros, always in the cache
        np.frombuffer(runner.pool, np.uint8)[: pool.page_count * pool.pages.page_bytes] = _PLAIN_BYTE
    return runner


def _sample_plans(config: EngineConfig, sizes: Sizes, vocab_size: int, context_tokens: int) -> list[StepPlan]:
    """Steps that differ in each term of the cost, with a short prompt first.

    A real core plans them, so their pages suit every kind of layer. Their KV is never computed.
    """
    rng, chunk = Random(0), sizes.chunk_tokens
    longest = min(sizes.context_length, sizes.sequence_tokens, _MOST_CONTEXT_TOKENS) // 2
    long = min(max(2 * context_tokens, 3 * chunk), longest)

    def steps(sequences: int, prompt_tokens: int, new_tokens: int, chunk_tokens: int) -> Iterator[StepPlan]:
        core = make_core(config, replace(sizes, chunk_tokens=chunk_tokens), vocab_size)
        for number in range(sequences):
            prompt = rng.choices(range(vocab_size), k=max(prompt_tokens, 1))
            core.submit(Request(id=str(number), prompt=prompt, max_new_tokens=new_tokens, sampling=Sampling(0)))
        while plan := core.plan_step():  # one at a time, so that no token is pending
            yield plan
            sample_rows = len(plan.sample_rows)
            core.finish_step(StepResult(rng.choices(range(vocab_size), k=sample_rows), [None] * sample_rows))

    def prompt_step(rows: int, end: int) -> StepPlan:
        rows = min(max(rows, 2), chunk, longest)
        return list(steps(1, max(end // rows, 1) * rows, 1, rows))[-1]

    def answer_step(sequences: int, tokens: int) -> StepPlan:
        sequences = min(max(sequences, 1), sizes.max_running_requests)
        tokens = min(tokens, longest, sizes.sequence_tokens // (2 * sequences))
        candidates = steps(sequences, tokens, min(sequences * tokens // chunk + 3, longest), chunk)
        return max(candidates, key=lambda plan: sum(len(segment.tokens) == 1 for segment in plan.segments))

    no_sample_row = next(steps(1, min(chunk, longest), 1, max(chunk // 24, 1)))
    prompts = [prompt_step(chunk // 8, 0), no_sample_row, prompt_step(chunk, 0), prompt_step(chunk // 4, long)]
    batches = [(1, context_tokens), (2, long), (4, context_tokens), (8, long), (max(chunk // 12, 16), context_tokens)]
    return prompts + [answer_step(*batch) for batch in batches]
