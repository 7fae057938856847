"""A seeded cluster, traffic and faults, and what must be true at the end."""

import random
from functools import partial

from baton.core.handoff.protocol import MEETING_TIMEOUT_S
from baton.core.request import Failure, Request
from baton.core.scheduler import Limits
from baton.core.step import LogprobOptions, Sampling
from tests.simulator.cluster import Cluster
from tests.simulator.model import VOCAB_SIZE, reference_answer

MAX_TOKENS = 40
REQUESTS = 24


def random_request(rng, request_id, prefixes):
    prompt = rng.choice(prefixes)[: rng.randint(0, 24)] + rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 5))
    prompt = prompt or [1]
    return Request(
        id=request_id,
        prompt=prompt,
        max_new_tokens=rng.randint(0, MAX_TOKENS - len(prompt)),
        sampling=Sampling(temperature=rng.choice([0, 1]), presence_penalty=rng.choice([0, 0, 1])),
        priority=rng.randrange(2),
        seed=rng.randrange(3),
        stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
        logprobs=rng.choice([None, LogprobOptions()]),
        score_from=rng.choice([None, None, None, rng.randint(1, len(prompt))]),
    )


def add_random_worker(cluster, page_size):
    rng = cluster.rng
    least_pages = -(-MAX_TOKENS // page_size)
    limits = Limits(
        rng.choice([1, 3, 16]),
        rng.choice([1, 5, 64]),
        rng.choice([1, 2, 2, 3]),
        rng.choice(["fcfs", "lpm", "priority"]),
    )
    page_count = int(least_pages * rng.choice([1, 1.5, 4]))
    return cluster.add_worker(page_count, page_size, limits, caching=rng.random() < 0.8)


def check_ending(request, effects, may_fail, first_token_only=False):
    """One ending, at the end; before it, only tokens of the right answer."""
    assert effects, f"{request.id} hung"
    *earlier, last = effects
    assert not any(isinstance(effect, Failure) or effect.finish for effect in earlier)
    answer, scores = reference_answer(request)
    outputs = [effect for effect in effects if not isinstance(effect, Failure)]
    made = [(output.token, output.logprobs) for output in outputs if output.token is not None]
    assert all(list(output.prompt.logprobs) == scores for output in outputs)
    if isinstance(last, Failure):
        assert may_fail, last
        assert made == answer[: len(made)]
    else:
        assert last.finish, f"{request.id} hung"
        assert made == (answer[:1] if first_token_only else answer)


def run_scenario(seed):
    rng = random.Random(seed)
    cluster = Cluster(rng)
    clock = cluster.clock
    page_size = rng.choice([1, 3, 4, 8])
    prefills = [add_random_worker(cluster, page_size) for _ in range(rng.randint(1, 2))]
    decodes = [add_random_worker(cluster, page_size) for _ in range(rng.randint(1, 2))]
    prefixes = [rng.choices(range(VOCAB_SIZE), k=24) for _ in range(2)]
    span_s = rng.choice([0.01, 1, 4])
    links_break = rng.random() < 0.3

    expectations = []
    for number in range(REQUESTS):
        request = random_request(rng, f"r{number}", prefixes)
        start = rng.uniform(0, span_s)
        if rng.random() < 0.3:
            workers, refuser = [rng.choice(cluster.workers)], None
            clock.at(start, partial(cluster.submit, request, *workers))
        else:
            workers = [rng.choice(prefills), rng.choice(decodes)]
            refuser = rng.choice(workers) if rng.random() < 0.1 else None
            clock.at(start, partial(cluster.submit_split, request, *workers, refuser))
        aborted = rng.random() < 0.2
        if aborted:
            worker = rng.choice(workers)
            abort = partial(worker.timed, worker.core.abort, request.id, "aborted", 499)
            clock.at(start + 10 * cluster.delay(), abort)
        may_fail = aborted or refuser is not None or (links_break and len(workers) == 2)
        expectations += [
            (request, worker, may_fail, worker is not workers[-1]) for worker in workers if worker is not refuser
        ]

    def break_a_link():
        if cluster.links:
            cluster.break_link(rng.choice(list(cluster.links.values())))

    for _ in range(3 if links_break else 0):
        clock.at(rng.uniform(0, span_s + 0.5), break_a_link)

    clock.run()
    if links_break:  # a Join lost with its link is the one case that only a timeout can end
        cluster.expire(MEETING_TIMEOUT_S)
    for request, worker, may_fail, first_token_only in expectations:
        check_ending(request, worker.ends[request.id], may_fail, first_token_only)
    for worker in cluster.workers:
        assert worker.core.is_idle and not worker.windows
        assert worker.core.stats().used_pages == 0
    return cluster
