"""What speculation drafts, and when it does not. The simulator's scenarios check that answers stay right."""

import pytest
from msgspec.structs import replace

from baton.core.costs import CostShape, StepCosts, StepWork
from baton.core.request import Failure, Namespace
from baton.core.scheduler import SchedulerLimits
from baton.core.speculation.speculator import SpeculationLimits
from baton.core.state_pages import StateShape
from baton.core.step import Sampling
from tests.core.helpers import PAGE, request, serve
from tests.simulator.cluster import COST_SHAPE, Drafting
from tests.simulator.model import VOCAB_SIZE, reference_answer

pytestmark = pytest.mark.fast

STATES = pytest.mark.parametrize(
    "shape", [None, StateShape(PAGE, 6, False), StateShape(PAGE, 1, True)], ids=["full", "window", "recurrent"]
)


def add_worker(cluster, shape=None, **drafting):
    drafting = Drafting(SpeculationLimits(VOCAB_SIZE, 64, model_costs=COST_SHAPE), **drafting)
    limits = SchedulerLimits(32, 16, 2)
    return cluster.add_worker(2000, PAGE, limits, state_shape=shape, state_count=200 * bool(shape), drafting=drafting)


def answer_of(each):
    return [token for token, _ in reference_answer(each)[0]]


def counts(worker, each):
    return worker.ends[each.id][-1].drafts


@STATES
@pytest.mark.parametrize("is_split", [False, True])
def test_a_perfect_draft_model_is_always_accepted(cluster, shape, is_split):
    """So its own KV is right too, after its rounds, a cache hit, a handoff and a prompt that it had to catch up on."""
    worker = add_worker(cluster, shape, page_count=200, state_shape=shape)
    prefill = add_worker(cluster, shape) if is_split else None
    for seed in (1, 2):
        each = request(f"r{seed}", [seed * at % 7 if at > 60 else at % 11 for at in range(70)], 90, seed=seed)
        serve(cluster, worker, each, prefill=prefill)
        early, last = worker.ends[each.id][20].drafts, counts(worker, each)  # until it has caught up, n-grams draft
        assert last.accepted_tokens - early.accepted_tokens == last.drafted_tokens - early.drafted_tokens > 45


@STATES
def test_a_perfect_draft_head_is_always_accepted_through_the_split(cluster, shape):
    prefill, decode = (add_worker(cluster, shape, has_head=True) for _ in range(2))
    serve(cluster, decode, each := request("r", [at % 11 for at in range(70)], 90), prefill=prefill)
    assert counts(decode, each).accepted_tokens == counts(decode, each).drafted_tokens > 60
    assert all(not plan.is_for_draft_head for plan in prefill.plans)


@STATES
def test_a_draft_model_that_errs_recovers_from_its_rejected_drafts(cluster, shape):
    worker, each = add_worker(cluster, shape, page_count=200, state_shape=shape, error_rate=0.2), request("r", [1], 300)
    serve(cluster, worker, each)
    assert counts(worker, each).drafted_tokens > counts(worker, each).accepted_tokens > 180


def test_a_rubbish_draft_model_is_given_up(cluster):
    cluster.row_s = 0.002
    worker = add_worker(cluster, page_count=200, error_rate=1)
    serve(cluster, worker, request("r", [1], 400))
    assert worker.draft_runner.steps < 100


def test_a_prediction_is_followed_past_an_edit(cluster):
    worker, each = add_worker(cluster), request("r", [1], 200)
    answer = answer_of(each)
    serve(cluster, worker, replace(each, prediction=answer[:90] + [3] * 7 + answer[100:]))
    assert len(worker.plans) < 60


def test_earlier_answers_serve_their_own_namespace_until_a_flush(cluster):
    worker = add_worker(cluster)

    def steps(name, salt):
        before = len(worker.plans)
        serve(cluster, worker, request(name, range(8), 120, namespace=Namespace(salt)))
        return len(worker.plans) - before

    first, other, again = steps("first", "a"), steps("other", "b"), steps("again", "a")
    assert worker.core.flush_cache()
    assert again < 30 < 90 < min(first, other, steps("flushed", "a"))


def test_drafts_do_not_evict_a_small_pools_cached_states(cluster):
    drafting, shape = Drafting(SpeculationLimits(VOCAB_SIZE, 64, model_costs=COST_SHAPE)), StateShape(PAGE, 1, True)
    worker = cluster.add_worker(
        200, PAGE, SchedulerLimits(8, 64, 2), state_shape=shape, state_count=10, drafting=drafting
    )
    hits = [serve(cluster, worker, request(f"r{number}", range(10), 60))[0].cached_tokens for number in range(3)]
    assert hits == [0, 8, 8] and worker.core.stats().accepted_tokens > 40


@pytest.mark.parametrize("first_timings", [{}, {16: 32, 32: 32}], ids=["fresh", "after a slow start"])
def test_no_drafts_once_every_row_costs_its_share(cluster, first_timings):
    cluster.row_s = 1
    worker = add_worker(cluster, page_count=2000, error_rate=0.2)
    for rows, seconds in first_timings.items():
        worker.core.costs.record(StepWork.decoding(rows, rows), seconds)
    requests = [request(f"r{seed}", [1], 100, seed=seed, sampling=Sampling(1)) for seed in range(16)]
    serve(cluster, worker, *requests)
    assert worker.core.stats().drafted_tokens < 0.05 * 1600


@pytest.mark.parametrize("is_accepted", [False, True])
def test_only_an_accepted_drafts_row_that_is_not_finite_fails_a_request(cluster, is_accepted):
    worker, each = add_worker(cluster), request("r", [1], 12)
    run = worker.runner.run

    def poisoned(plan, masks):
        result, [segment] = run(plan), plan.segments
        has_it = segment.start and len(segment.tokens) > 1 and (segment.tokens[1] == result.tokens[0]) == is_accepted
        return replace(result, non_finite_rows=[1] if has_it else [])

    worker.runner.run, answer = poisoned, answer_of(each)
    cluster.submit(
        replace(each, prediction=[answer[0], *((token + (not is_accepted)) % VOCAB_SIZE for token in answer[1:])]),
        worker,
    )
    cluster.clock.run()
    assert isinstance(worker.ends["r"][-1], Failure) == is_accepted
    assert is_accepted or counts(worker, each).drafted_tokens


def test_costs_learn_a_shape_and_follow_a_drift():
    costs, true_s = StepCosts(CostShape(free_rows=5)), {1: 1.0, 4: 1.1, 5: 1.9}
    for speed in (1, 3):
        for rows in [1] * 30 + [1, 4, 5] * 10:
            costs.record(StepWork(rows), true_s[rows] * speed)
        assert {rows: costs.seconds(StepWork(rows)) / speed for rows in true_s} == pytest.approx(true_s, rel=0.03)
