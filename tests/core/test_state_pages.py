"""What the core holds, sends and reuses of windowed and recurrent state."""

from copy import deepcopy

import pytest

from baton.core.handoff.protocol import SendPages
from baton.core.scheduler import SchedulerLimits
from baton.core.state_pages import StateShape
from baton.core.step import NO_PAGE, Sampling
from tests.core.helpers import PAGE, request, serve

pytestmark = pytest.mark.fast

WINDOW, RECURRENT = StateShape(PAGE, 9, is_recurrent=False), StateShape(PAGE, 1, is_recurrent=True)
both_kinds = pytest.mark.parametrize("shape", [WINDOW, RECURRENT], ids=["window", "recurrent"])


def worker_with(cluster, shape, state_count=100, chunk_tokens=8):
    return cluster.add_worker(
        500, PAGE, SchedulerLimits(16, chunk_tokens, 2), state_shape=shape, state_count=state_count
    )


def state_pages_of(worker):
    return [set(segment.state_pages) - {NO_PAGE} for plan in worker.plans for segment in plan.segments]


@both_kinds
def test_a_long_sequence_fits_a_pool_of_one_window(cluster, shape):
    worker = worker_with(cluster, shape, state_count=shape.most_pages(400, 8))
    serve(cluster, worker, request("long", range(200), 200))
    assert worker.core.stats().retractions == 0


@both_kinds
def test_a_plan_never_changes_once_it_is_made(cluster, shape, monkeypatch):
    """Backends keep no copy, and read it while the core goes on."""
    worker, as_made = worker_with(cluster, shape), []
    plan_step = worker.core.plan_step

    def plan_and_copy(now_s):
        if plan := plan_step():
            as_made.append(deepcopy(plan))
        return plan

    monkeypatch.setattr(worker.core, "plan_step", plan_and_copy)
    serve(cluster, worker, request("long", range(30), 30, sampling=Sampling(repetition_penalty=2)))
    assert worker.plans == as_made and as_made[-1].sample_rows[0].history


@both_kinds
def test_an_answer_touches_no_new_memory_once_past_the_window(cluster, shape):
    worker = worker_with(cluster, shape)
    serve(cluster, worker, request("long", [1], 400))
    assert len(set().union(*state_pages_of(worker))) <= shape.most_pages(400, 1) + 1


@pytest.mark.parametrize(("shape", "expected"), [(WINDOW, 3), (RECURRENT, 1)])
def test_what_lies_behind_the_window_is_not_sent(cluster, shape, expected):
    prefill, decode = worker_with(cluster, shape), worker_with(cluster, shape)
    sends, carry_out = [], prefill._carry_out
    prefill._carry_out = lambda effect: (sends.append(effect), carry_out(effect))
    serve(cluster, decode, request("split", range(102)), prefill=prefill)
    assert sum(len(each.pages) for each in sends if isinstance(each, SendPages) and each.are_state_pages) == expected


@both_kinds
def test_a_second_turn_goes_on_from_the_end_of_the_answer_or_of_the_prompt(cluster, shape):
    worker = worker_with(cluster, shape, chunk_tokens=64)
    serve(cluster, worker, request("first", range(50), 41))
    answer = [output.token for output in worker.ends["first"]]
    [report] = serve(cluster, worker, request("second", [*range(50), *answer, 1, 2, 3]))
    assert report.cached_tokens == 88
    [report] = serve(cluster, worker, request("reworded", [*range(50), *range(30)]))
    assert report.cached_tokens == 48


@both_kinds
def test_a_second_turn_may_leave_out_the_end_of_the_prompt(cluster, shape):
    worker = worker_with(cluster, shape, chunk_tokens=64)
    serve(cluster, worker, request("first", range(49)))
    assert serve(cluster, worker, request("second", [*range(46), *range(20)]))[0].cached_tokens >= 40


def test_a_prompt_touches_no_new_memory_once_past_a_few_windows(cluster):
    def touched(length):
        serve(cluster, worker := worker_with(cluster, WINDOW, state_count=500), request("long", range(length)))
        return len(set().union(*state_pages_of(worker)))

    assert touched(1600) == touched(160) < 16


def test_a_snapshot_is_taken_where_two_prompts_part(cluster):
    worker = worker_with(cluster, RECURRENT, chunk_tokens=64)
    prompts = [[*range(30), *[number] * 20] for number in range(3)]
    reports = [serve(cluster, worker, request(str(prompt[-1]), prompt))[0] for prompt in prompts]
    assert [report.cached_tokens for report in reports] == [0, 0, 28]


@both_kinds
def test_one_long_prompt_does_not_push_out_the_end_of_another(cluster, shape):
    worker = worker_with(cluster, shape, state_count=16)
    serve(cluster, worker, request("short", range(50)))
    serve(cluster, worker, request("long", range(1000, 1900)))
    assert serve(cluster, worker, request("again", range(50)))[0].cached_tokens == 48
