"""A grammar's masks arrive while a step runs. The simulator's scenarios check that answers stay right."""

from itertools import count

import pytest

from baton.core.scheduler import SchedulerLimits
from baton.core.state_pages import StateShape
from baton.core.step import PENDING_MASK
from tests.core.helpers import PAGE, request, serve
from tests.simulator.model import reference_answer

pytestmark = pytest.mark.fast


def long_constrained_request():
    """The fake grammar may end an answer anywhere."""
    candidates = (request("constrained", [1, 2], 40, seed=seed, constraint=True) for seed in count())
    return next(each for each in candidates if len(reference_answer(each)[0]) == 40)


def test_a_constrained_request_does_not_end_overlap(cluster):
    worker = cluster.add_worker(100, PAGE, SchedulerLimits(8, 16, 2))
    cluster.delay = lambda: 0.01
    cluster.mask_delay = lambda: 0.001
    serve(cluster, worker, request("plain", [3], 40), long_constrained_request())
    plain_tokens = [plan.segments[0].tokens[0] for plan in worker.plans[1:40]]
    assert all(token < 0 for token in plain_tokens)  # each step was planned while the one before it ran
    assert sum(row.allowed == PENDING_MASK for plan in worker.plans for row in plan.sample_rows) > 30
    assert worker.core.stats().retractions == 0


def test_a_mask_that_comes_too_late_retracts_only_its_request(cluster):
    worker = cluster.add_worker(100, PAGE, SchedulerLimits(8, 16, 2), True, StateShape(PAGE, 1, True), 20)
    delays_s = iter([0.001] * 10 + [5] + [0.001] * 100)
    cluster.delay, cluster.mask_delay = lambda: 0.01, lambda: next(delays_s)
    ends_s = {}
    cluster.clients["plain"] = lambda *_: ends_s.update(plain=cluster.clock.now_s)
    serve(cluster, worker, request("plain", [3], 40), long_constrained_request())
    assert ends_s["plain"] < 0.5 and [worker.ends[name][-1].retractions for name in ("plain", "constrained")] == [0, 1]
