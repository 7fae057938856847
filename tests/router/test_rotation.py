"""The rule that picks the model in rotation, on a fake clock."""

import random
from itertools import groupby, permutations

import pytest

from baton.router.fleet.rotation import FALLBACK_AFTER_S, MAX_RETURN_AFTER_S, Rotation, WorkerView

OLD, NEW = {"weights": "old"}, {"weights": "new"}


def ready(model, role="unified"):
    return WorkerView(model, role, is_ready=True)


def down(model, role="unified"):
    return WorkerView(model, role, is_ready=False)


def serving_old(*roles, always_split=False):
    rotation = Rotation(always_split)
    rotation.review([ready(OLD, role) for role in roles or ["unified"]], 0)
    return rotation


def test_the_first_choice_waits_for_every_probe_and_takes_the_most_workers():
    rotation = Rotation(always_split=False)
    rotation.review([ready(NEW), down({}), down({})], 0, is_all_probed=False)
    assert rotation.serving is None and rotation.is_switching
    rotation.review([ready(NEW), ready(OLD), ready(OLD)], 0.1)
    assert rotation.serving == OLD


def test_no_number_of_newcomers_displaces_a_worker_that_serves():
    rotation = serving_old()
    for now_s in range(100):
        rotation.review([*[ready(NEW)] * 5, ready(OLD)], now_s)
        assert rotation.serving == OLD


def test_a_short_fault_changes_nothing_and_a_long_one_nothing_for_good():
    rotation, served = serving_old(), []
    for now_s, incumbent in [(1, down), (2, down), (2.5, ready), (3, down), (6, down), (9999, down), (1e4, ready)]:
        rotation.review([incumbent(OLD), ready(NEW)], now_s)
        served.append(rotation.serving)
    assert served == [OLD] * 4 + [NEW] * 3
    rotation.review([ready(OLD), ready(NEW)], 1e4 + MAX_RETURN_AFTER_S)
    assert rotation.serving == OLD


def test_a_worker_that_keeps_crashing_does_not_keep_changing_the_model():
    rotation, served = serving_old(), []
    for now_s in range(1000):
        rotation.review([(ready if now_s % 10 < 5 else down)(OLD), ready(NEW)], now_s)
        served.append(rotation.serving["weights"])
    assert len(list(groupby(served))) <= 8 and rotation.desired == OLD


def test_a_drain_switches_at_once_and_a_removal_for_good():
    rotation = serving_old()
    assert not rotation.review([WorkerView(OLD, "unified", is_ready=False, is_draining=True), ready(NEW)], 1)
    assert (rotation.serving, rotation.desired) == (NEW, OLD)
    assert rotation.review([ready(NEW)], 1)
    rotation.review([ready(OLD), ready(NEW)], 100)
    assert rotation.serving == NEW


@pytest.mark.parametrize("always_split", [False, True])
def test_every_order_of_restarts_switches_once(always_split):
    roles = ["prefill", "decode"] * 2
    for order in permutations(range(4)):
        if always_split and roles[order[0]] == roles[order[1]]:
            continue  # no pair would be left, whatever a router did
        rotation, now_s = serving_old(*roles, always_split=always_split), 0
        workers, served = [ready(OLD, role) for role in roles], []
        for index in order:
            for state in (down(OLD, roles[index]), ready(NEW, roles[index])):
                workers[index] = state
                rotation.review(workers, now_s)
                rotation.review(workers, now_s := now_s + FALLBACK_AFTER_S)
                able = {worker.role for worker in workers if worker.is_ready and worker.model == rotation.serving}
                assert len(able) > always_split
                served.append(rotation.serving["weights"])
        assert [name for name, _ in groupby(served)] == ["old", "new"] and rotation.desired == NEW


def test_no_run_of_faults_makes_a_stray_worker_permanent():
    rng, rotation, now_s = random.Random(0), serving_old(), 0
    for _ in range(2000):
        workers = [rng.choice([ready, down])(model) for model in (OLD, NEW, OLD, {"weights": "third"})]
        assert not rotation.review(workers, now_s := now_s + rng.uniform(0, 3))
        assert rotation.desired == OLD


def test_an_adapters_name_keeps_its_first_content_while_a_worker_has_it():
    first, second = OLD | {"adapter a": "1"}, OLD | {"adapter a": "2"}
    rotation = serving_old()
    for models, serving in [([OLD, first], first), ([second, first], first), ([second, OLD], second)]:
        rotation.review(list(map(ready, models)), 1)
        assert rotation.serving == serving
