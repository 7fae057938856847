"""The planner, on made-up costs whose answers can be worked out by hand."""

import json
import shlex
import subprocess
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import msgspec
import pytest

from baton.bench.goodput import Outcome, summarise
from baton.bench.plan import timing
from baton.bench.plan.costs import Costs, StepCost, fit
from baton.bench.plan.hosts import Hosts
from baton.bench.plan.report import verdict
from baton.bench.plan.search import WorkerMix, ranked, search
from baton.bench.plan.simulation import Arrival, Deployment, simulate
from baton.checkpoint.checkpoint import open_checkpoint
from baton.cli import make_parser
from baton.config import EngineConfig, RouterConfig
from baton.core.costs import StepWork
from baton.core.slo import Slo
from baton.errors import SetupError
from baton.sizing.sizes import compute_sizes
from tests.servers import BATON

# A row takes a second on two threads, and two on one. Nothing else takes any time.
NO_PYTHON = {"python_step_s": 0, "python_token_s": 0, "router_step_s": 0, "router_token_s": 0, "request_s": 0}
COSTS = Costs({1: StepCost(row_s=2), 2: StepCost(row_s=1)}, **NO_PYTHON)
CPU = EngineConfig(model_path="", backend="cpu", device="cpu")


def arrival(time_s, prompt_tokens, output_tokens, token=1):
    return Arrival(time_s, [token] * prompt_tokens, output_tokens)


def close_to(times_s):
    return pytest.approx(times_s, abs=0.01)  # the messages of a handoff


@pytest.fixture(scope="module")
def replay(tiny_model):
    sizes = compute_sizes(
        EngineConfig(model_path="", backend="cpu", threads=2, max_total_tokens=1024), open_checkpoint(str(tiny_model))
    )

    def run(layout, *arrivals, shared_cores=2, costs=COSTS):
        chunked = replace(sizes, chunk_tokens=layout.chunk_tokens)
        config = msgspec.structs.replace(CPU, chunked_prefill_size=layout.chunk_tokens)
        deployment = Deployment(layout.roles, config, chunked, RouterConfig(handoff_threshold=32), shared_cores)
        return simulate(deployment, costs, arrivals)

    return run


def test_a_fit_finds_the_floor_and_predicts_other_steps():
    true = StepCost(1e-3, 2e-3, 5e-4, 6e-7, 2e-6, knee_rows=8)
    timed = [(1, 1, 99, 99), (2, 2, 900, 900), (4, 4, 400, 400), (8, 0, 36, 8), (16, 16, 1600, 1600)]
    timed += [(24, 1, 300, 24), (48, 1, 30000, 600), (192, 1, 18528, 192)]
    found = fit({StepWork(*each): true.seconds(StepWork(*each)) for each in timed})
    for work in (StepWork(1, 1, 10, 10), StepWork(500, 30, 400_000, 9000)):
        assert found.seconds(work) == pytest.approx(true.seconds(work))


def test_noisy_timings_give_no_negative_cost():
    found = fit({StepWork(1, 1, 9, 9): 0.02, StepWork(1, 1, 900, 900): 0.01, StepWork(64, 1, 2080, 64): 0.1})
    assert min(vars(found).values()) >= 0


def test_costs_between_and_below_the_measured_thread_counts():
    costs = Costs({2: StepCost(fixed_s=6), 6: StepCost(fixed_s=2)})
    assert [costs.step_s(StepWork(1, 1, 1, 1), threads) for threads in (1, 2, 3, 6)] == pytest.approx([12, 6, 4, 2])


def test_a_prompt_is_read_once_and_then_found_in_the_cache(replay):
    first, second = replay(WorkerMix(0, 0, 1, 16), arrival(0, 40, 3), arrival(100, 40, 1))
    assert first.token_times_s == [40, 41, 42]
    assert second.first_token_s == 40 - 32


def test_a_prompt_waits_for_the_steps_in_flight_and_pauses_a_stream_by_a_chunk(replay):
    stream, prompt = replay(WorkerMix(0, 0, 1, 20), arrival(0, 1, 6), arrival(0.5, 40, 1, token=2))
    assert stream.gaps_s == [1, 21, 21, 1, 1]
    assert prompt.token_times_s == [2 + 21 + 21]


def test_a_busy_neighbour_takes_half_of_the_cores_until_it_is_done(replay):
    arrivals = arrival(0, 10, 1), arrival(0, 30, 1, token=2)
    assert [each.first_token_s for each in replay(WorkerMix(0, 0, 2, 64), *arrivals)] == [20, 40]
    assert [each.first_token_s for each in replay(WorkerMix(0, 0, 2, 64), *arrivals, shared_cores=None)] == [10, 30]


def test_a_split_slows_a_stream_without_pausing_it(replay):
    stream, prompt = replay(WorkerMix(1, 1, 0, 20), arrival(0, 1, 60), arrival(1, 40, 1, token=2))
    assert max(stream.gaps_s) == close_to(2)
    assert prompt.first_token_s == close_to(80)


def test_only_long_prompts_pay_for_the_link(replay, tiny_model):
    page_bytes = compute_sizes(CPU, open_checkpoint(str(tiny_model))).layout.page_bytes
    costs, arrivals = replace(COSTS, link_bytes_per_s=page_bytes), (arrival(0, 32, 1), arrival(99, 48, 1, token=2))
    outcomes = replay(WorkerMix(1, 1, 0, 64), *arrivals, shared_cores=None, costs=costs)
    assert [each.first_token_s for each in outcomes] == close_to([32, 48 + 3])


def test_python_and_the_router_take_time_from_the_same_cores(replay):
    costs = replace(COSTS, python_step_s=0.2, python_token_s=0.1, router_step_s=0.4, router_token_s=0.1)
    [outcome] = replay(WorkerMix(0, 0, 1, 16), arrival(0, 1, 3), costs=costs)
    assert outcome.gaps_s == pytest.approx([1.4, 1.4])


def test_a_request_that_cannot_fit_is_a_miss(replay):
    assert "longer than" in replay(WorkerMix(0, 0, 1, 16), arrival(0, 2000, 1))[0].failure


def with_goodput(goodput):
    return replace(summarise([Outcome(0, 1, 1, [1])], Slo()), goodput_requests_per_s=goodput)


@pytest.mark.parametrize("best", [WorkerMix(5, 11, 0, 64), WorkerMix(13, 3, 0, 512), WorkerMix(6, 8, 2, 128)])
def test_the_search_finds_a_peak_without_trying_every_layout(best):
    def estimate(layout):
        distance = abs(layout.prefill - best.prefill) + abs(layout.unified - best.unified)
        return with_goodput(0.9 ** (distance + (layout.chunk_tokens != best.chunk_tokens)))

    found = search(16, [64, 128, 256, 512], estimate)
    assert ranked(found)[0] == best
    assert len(found) < 32 and all(len(layout.roles) == 16 for layout in found)
    assert len(best.scaled_to(250).roles) == 250


@pytest.mark.parametrize(("goodput", "words"), [(0.5, "Do not split"), (1.01, "Do not split"), (1.1, "Split")])
def test_a_split_must_win_clearly(goodput, words):
    estimates = {WorkerMix(1, 1, 0, 64): with_goodput(goodput), WorkerMix(0, 0, 2, 64): with_goodput(1)}
    assert verdict(estimates).startswith(words)


def test_workers_beyond_this_host_have_cores_of_their_own():
    here, spread = Hosts.of(CPU, 4, None, cores=8, gpus=0), Hosts.of(CPU, 200, 4, cores=8, gpus=0)
    assert (here.count, here.shared_cores, here.thread_counts(8)) == (1, 8, [2, 4, 8])
    assert (spread.count, spread.shared_cores, spread.threads) == (50, None, 2)
    with pytest.raises(SetupError, match="--workers-per-host 8 or less"):
        Hosts.of(CPU, 200, 9, cores=8, gpus=0)


def test_steps_are_timed_for_as_long_as_was_asked(tiny_model, monkeypatch):
    checkpoint, shares = open_checkpoint(str(tiny_model)), []
    sizes = compute_sizes(CPU, checkpoint, 1)
    # Every step seems to take a second.
    monkeypatch.setattr(timing, "time", Mock(monotonic=count().__next__, perf_counter=count().__next__))
    timing.time_steps(CPU, checkpoint, sizes, 20, [1], cores=1, budget_s=400, on_progress=shares.append)
    assert shares[-1] > 0.95


def test_the_command_prints_one_that_baton_up_takes(tiny_model, tmp_path):
    trace = tmp_path / "trace.csv"
    rows = [f"2023-11-16 18:15:{second:02},{20 + 9 * second},5" for second in range(12)]
    trace.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    flags = "--workers=2 --backend=cpu --page-size=8 --measure-seconds=0.2 --slo=ttft=1000s --json"
    command = [*BATON, "plan", "--model-path", tiny_model, "--trace", trace, *flags.split()]
    done = subprocess.run([*command, "--chunked-prefill-size", "32", "-1"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert [each["estimate"]["within_slo"] for each in plan["layouts"]] == [12] * 6
    assert plan["verdict"].startswith("Do not split")
    up, best = make_parser().parse_args(shlex.split(plan["command"])[1:]), plan["layouts"][0]
    assert (up.unified, up.chunked_prefill_size, up.page_size) == (best["unified"], best["chunk_tokens"], 8)
