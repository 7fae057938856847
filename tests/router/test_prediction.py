"""Placement and roles under an SLO, on the planner's simulated cluster."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from baton.bench.goodput import summarise
from baton.bench.plan.costs import Costs, StepCost
from baton.bench.plan.search import WorkerMix
from baton.bench.plan.simulation import Arrival, Deployment, SimulatedCluster
from baton.checkpoint.checkpoint import open_checkpoint
from baton.config import EngineConfig, RouterConfig
from baton.core.costs import CostReport, CostShape
from baton.core.slo import Slo
from baton.router.fleet.affinity import estimate_tokens
from baton.router.fleet.prediction import Predictor
from baton.router.fleet.roles import RoleBalancer
from baton.router.fleet.worker_handle import WorkerHandle
from baton.router.fleet.workload import WorkerSpeed
from baton.sizing.sizes import compute_sizes

CONFIG = EngineConfig(model_path="", backend="cpu", device="cpu", threads=2, max_total_tokens=32768)
COSTS = Costs({2: StepCost(fixed_s=0.005, row_s=0.001)})
SLO = "ttft=2s,itl=40ms"
WARM_UP = [Arrival(0.5 * number, [number + 1] * 200, 3) for number in range(4)]


@pytest.fixture(scope="module")
def replay(tiny_model):
    sizes = compute_sizes(CONFIG, open_checkpoint(str(tiny_model)))

    def run(workers, arrivals, shared_cores=None, **routing):
        roles = WorkerMix.usual(workers, 0).roles
        cluster = SimulatedCluster(Deployment(roles, CONFIG, sizes, RouterConfig(**routing), shared_cores), COSTS)
        outcomes = cluster.replay(WARM_UP + arrivals)[len(WARM_UP) :]
        for worker in cluster.workers.values():
            workload = worker.worker_handle.workload
            assert workload.requests == workload.streaming == workload.context_tokens == 0
        return cluster, outcomes

    return run


def traffic(start_s, seconds, rate, prompt_tokens, output_tokens):
    rng = random.Random(start_s)
    times_s = (start_s + number / rate for number in range(round(seconds * rate)))
    return [Arrival(time_s, rng.choices(range(9, 999), k=prompt_tokens), output_tokens) for time_s in times_s]


@pytest.mark.parametrize(
    ("shared_cores", "routing", "is_streaming", "prompt_tokens", "is_split"),
    [
        (None, {}, True, 100, True),
        (None, {}, True, 8, False),
        (None, {}, False, 100, False),  # it would delay nobody
        (2, {}, True, 100, False),
        (2, {}, True, 1000, True),
        (2, {"slo": SLO}, True, 1000, False),
        (2, {"slo": SLO, "handoff_threshold": 99}, False, 100, True),
        (2, {"slo": SLO, "handoff_threshold": 100}, False, 100, False),
        (2, {"slo": SLO, "handoff": "always"}, False, 8, True),
    ],
)
def test_when_a_request_is_split(replay, shared_cores, routing, is_streaming, prompt_tokens, is_split):
    stream = [Arrival(5, [7], 400)] * is_streaming
    computed = [
        replay(2, arrivals, shared_cores, **routing)[0].workers["prefill0"].core.stats().computed_tokens
        for arrivals in (stream, [*stream, Arrival(6, [8] * prompt_tokens, 2)])
    ]
    assert computed[1] - computed[0] == prompt_tokens * is_split


def test_a_request_goes_where_its_prefix_is_cached(replay):
    prefixes = [each.prompt for each in traffic(0, 1, 4, 1000, 1)]
    arrivals = [Arrival(5 + 0.4 * turn, [*prefixes[turn % 4], turn + 9], 5) for turn in range(24)]
    _, outcomes = replay(4, arrivals, slo=SLO)
    assert max(each.first_token_s for each in outcomes[8:]) < 0.2


def test_roles_follow_the_traffic_without_flapping(replay):
    arrivals = traffic(5, 35, 2.5, 16, 600) + traffic(45, 45, 2.6, 1000, 4)
    cluster, outcomes = replay(4, arrivals, slo="ttft=3s,itl=15ms")
    assert summarise(outcomes, Slo.parse("ttft=3s,itl=15ms")).within_slo_share > 0.9
    roles = [role for _, _, role in cluster.role_changes]
    assert roles == sorted(roles) and Counter(roles)["decode"] >= 1 and Counter(roles)["prefill"] >= 2
    for name in cluster.workers:
        times_s = [time_s for time_s, changed, _ in cluster.role_changes if changed == name]
        assert all(later - earlier >= 30 for earlier, later in pairwise(times_s))
    assert not replay(4, arrivals[:40])[0].role_changes


def test_a_prompt_s_tokens_are_estimated_from_its_json():
    assert estimate_tokens({"input_ids": [[1, 20000, 3], [4]], "max_tokens": 9}) == 4
    assert estimate_tokens({"prompt": "word " * 800}) == pytest.approx(1000, abs=5)
    assert estimate_tokens({"messages": [{"url": "data:image/png;base64," + "A" * 10**5}]}) < 10
    assert estimate_tokens({"messages": [{"source": {"data": "A" * 10**5}}]}) < 10


def decode_worker(port, unit_s, streams):
    handle = WorkerHandle(f"http://127.0.0.1:{port}", "decode")
    handle.workload.speed = WorkerSpeed(costs=CostReport(CostShape(), [1], [unit_s], 1.0), chunk_tokens=192)
    handle.workload.requests = handle.workload.streaming = handle.in_flight = streams
    return handle


@pytest.mark.parametrize(("unit_s", "is_chosen"), [(0.008, False), (0.005, True)])
def test_a_fuller_worker_gets_a_stream_only_if_it_is_faster_by_more_than_the_estimates_error(unit_s, is_chosen):
    workers = fuller, _ = decode_worker(1, unit_s, 45), decode_worker(2, 0.01, 40)
    best = Predictor([], 1, Slo.parse("itl=80ms"), 0).best({each: [] for each in workers}, workers)
    assert (best.generator is fuller) == is_chosen


def test_a_worker_too_loaded_to_keep_the_slo_is_not_taken_to_have_room():
    overloaded, busy = decode_worker(1, 0.05, 100), decode_worker(2, 0.02, 5)
    best = Predictor([], 1, Slo.parse("itl=40ms"), 0).best({overloaded: [], busy: []}, [overloaded, busy])
    assert best.generator is busy


def test_late_prompts_do_not_pile_up_on_a_worker_too_loaded_to_keep_the_slo():
    """The streams fill both workers' steps, but only the first worker's lone step is over the limit."""
    overloaded, busy = decode_worker(1, 0.04, 250), decode_worker(2, 0.02, 200)
    best = Predictor([], 100, Slo.parse("ttft=1ms,itl=40ms"), 0).best({overloaded: [], busy: []}, [overloaded, busy])
    assert best.generator is busy


@pytest.mark.parametrize(
    ("handoff", "roles"), [("auto", "prefill decode"), ("always", "prefill decode"), ("always", "prefill")]
)
def test_the_last_prefill_worker_stays_while_decode_has_run_no_step_or_is_down(handoff, roles):
    workers = [WorkerHandle(f"http://127.0.0.1:{port}", role) for port, role in enumerate(roles.split(), 1)]
    workers[0].workload.speed = WorkerSpeed(costs=CostReport(CostShape(), [1], [0.01], 1.0))
    balancer = RoleBalancer.of(RouterConfig(slo=SLO, handoff=handoff))
    assert not any(balancer.review(workers, now_s) for now_s in range(10))


def test_the_last_prefill_worker_is_replaced_if_every_request_must_be_split():
    workers = [decode_worker(port, 0.01, 0) for port in (1, 2, 3)]
    balancer = RoleBalancer.of(RouterConfig(slo=SLO, handoff="always"))
    assert [[role for _, role in balancer.review(workers, now_s)] for now_s in range(4)] == [[], [], [], ["prefill"]]


def test_a_pair_of_workers_changes_roles_both_ways(replay):
    arrivals = traffic(5, 20, 1.2, 16, 600) + traffic(35, 45, 1.2, 1000, 4)
    cluster, _ = replay(2, arrivals, slo="ttft=3s,itl=15ms")
    assert [role for _, _, role in cluster.role_changes] == ["decode", "prefill"]
