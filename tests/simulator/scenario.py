"""A seeded cluster, traffic and faults, and what must be true at the end."""

import random
from functools import partial
from typing import get_args

from msgspec.structs import replace

from baton.core.handoff.protocol import BOOTSTRAP_TIMEOUT_S
from baton.core.request import Failure, ImageDigest, Output, Request
from baton.core.scheduler import SchedulerLimits
from baton.core.slo import Slo
from baton.core.speculation.speculator import SpeculationLimits
from baton.core.state_pages import StateShape
from baton.core.step import LogprobOptions, Sampling, Tile
from baton.core.tiers import WritePolicy
from tests.simulator.cluster import COST_SHAPE, Cluster, Drafting
from tests.simulator.model import VOCAB_SIZE, reference_answer

MAX_TOKENS = 40
SLOS = (None, None, Slo(0.05, 0.016), Slo(1, 0.04), Slo(tpot_s=0.02, e2e_s=0.5), Slo(itl_s=0.001))
REQUEST_COUNTS = (2, 3, 3, 4, 4, 6, 8, 20)


def random_request(rng, request_id, prefixes):
    prompt = rng.choice(prefixes)[: rng.randint(0, 24)] + rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 5))
    prompt = prompt or [1]
    score_from = rng.choice([None, None, None, rng.randint(1, len(prompt))])
    starts = range(3, len(prompt) - 4, 7) if rng.random() < 0.25 else ()
    tiles = tuple(Tile(start, 4, rng.choice([b"a", b"a", b"b"]), columns=2) for start in starts)
    request = Request(
        id=request_id,
        prompt=prompt,
        max_new_tokens=rng.randint(0, MAX_TOKENS - len(prompt)),
        sampling=Sampling(temperature=rng.choice([0, 1]), presence_penalty=rng.choice([0, 0, 1])),
        priority=rng.randrange(2),
        slo=rng.choice(SLOS),
        seed=rng.randrange(3),
        stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
        logprobs=LogprobOptions() if score_from or rng.random() < 0.4 else None,
        score_from=score_from,
        constraint=rng.random() < 0.25 or None,  # each worker puts a matcher here
        tiles=tiles,
        images=tuple(ImageDigest(tile.start, tile.pixels) for tile in tiles),
    )
    error_rate = rng.choice([0, 0.2, 1])
    predicted = [
        rng.randrange(VOCAB_SIZE) if rng.random() < error_rate else token for token, _ in reference_answer(request)[0]
    ]
    return replace(request, prediction=rng.choice([(), predicted]))


def random_drafting(rng, page_size):
    limits = SpeculationLimits(
        VOCAB_SIZE, rng.choice([8, 80]), rng.choice([1, 4, 15]), rng.choice([1, 3]), model_costs=COST_SHAPE
    )
    state_shape = rng.choice([None, StateShape(page_size, 4, False), StateShape(page_size, 1, True)])
    page_count = rng.choice([0, 1, 4]) * -(-MAX_TOKENS // page_size)
    error_rate, context_tokens = rng.choice([0, 0.3, 1]), rng.choice([25, MAX_TOKENS])
    return Drafting(limits, page_count, state_shape, error_rate, context_tokens, has_head=rng.random() < 0.3)


def add_random_worker(cluster, page_size, state_shape, has_tiers):
    rng = cluster.rng
    least_pages = -(-MAX_TOKENS // page_size)
    limits = SchedulerLimits(
        rng.choice([1, 3, 16]),
        rng.choice([1, 5, 64]),
        rng.choice([1, 2, 2, 3]),
        rng.choice(["fcfs", "lpm", "priority"]),
        is_pipelined=rng.random() < 0.25,
        is_chunk_given=rng.random() < 0.5,
    )
    page_count = int(least_pages * rng.choice([1, 1.5, 4]))
    policy = rng.choice(get_args(WritePolicy)) if has_tiers else None
    state_count = state_shape and int(state_shape.most_pages(MAX_TOKENS, limits.chunk_tokens) * rng.choice([1, 1.5, 4]))
    is_caching, drafting = rng.random() < 0.8, random_drafting(rng, page_size) if rng.random() < 0.85 else None
    return cluster.add_worker(
        page_count, page_size, limits, is_caching, state_shape, state_count or 0, policy, drafting
    )


def check_ending(request, effects, may_fail):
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
        assert made == answer


class Client:
    """One request, behind a router that resumes it from the tokens so far whenever a try is lost."""

    def __init__(self, cluster, request):
        self.cluster = cluster
        self.request = request
        self.made = []
        self.ending = None
        self.tries = []  # (request, its workers)
        self._refuser = None

    def start(self, may_be_refused=False):
        cluster, rng = self.cluster, self.cluster.rng
        earlier_output = [token for token, _ in self.made]
        request = replace(self.request, id=f"{self.request.id}.{len(self.tries)}", earlier_output=earlier_output)
        request = replace(request, arrival_s=cluster.clock.now_s)
        workers = rng.sample(cluster.workers, rng.choice([1, 2, 2, 2]))
        if rng.random() < 0.9:  # or else the two play each other's parts, as around a change of roles
            workers.sort(key=cluster.workers.index)
        self.tries.append((request, workers))
        cluster.clients[request.id] = self._hear
        self._repeats = bool(earlier_output)
        if len(workers) == 1:
            cluster.submit(request, *workers)
        else:
            self._refuser = rng.choice(workers) if may_be_refused and rng.random() < 0.1 else None
            cluster.submit_split(request, *workers, self._refuser)
            if self._refuser:
                self._end_try("refused")

    def leave(self):
        if self.tries and not self.ending:
            self._end_try("left")

    def on_death(self, worker):
        if self.tries and not self.ending:
            request, workers = self.tries[-1]
            if worker is workers[-1] or (worker in workers and not worker.ends[request.id]):
                self._end_try(None)

    def _hear(self, worker, effect):
        request, workers = self.tries[-1]
        if self.ending or effect.request_id != request.id:
            return
        if isinstance(effect, Failure):
            assert effect.status in (502, 503, 504), effect
            self._end_try(None)
        elif worker is workers[-1]:
            if self._repeats:
                self._check_replay(effect)
            elif effect.token is not None:
                self.made.append((effect.token, effect.logprobs))
            self.ending = effect.finish

    def _check_replay(self, output):
        """A resumed try scores the earlier tokens as they were scored, and makes the last of them again."""
        self._repeats = False
        assert (output.token, output.logprobs) == self.made[-1], "a wrong token"
        earlier_scores = [score for _, score in self.made[:-1] if score]
        assert list(output.prompt.logprobs) == reference_answer(self.request)[1] + earlier_scores

    def _end_try(self, ending):
        """Close both connections, which each worker hears of in its own time."""
        self.ending = ending
        request, workers = self.tries[-1]
        for worker in workers if ending != "refused" else ():
            abort = partial(worker.timed, worker.core.abort, request.id, "the connection was closed", 502)
            self.cluster.clock.after(self.cluster.delay(), abort)
        if not ending:
            self.start()


def run_scenario(seed):
    rng = random.Random(seed)
    cluster = Cluster(rng)
    clock, cluster.row_s = cluster.clock, rng.choice([0, 0.0001, 0.003])
    page_size = rng.choice([1, 3, 4, 8, 8])
    window, recurrent = StateShape(page_size, rng.choice([0, 1, 4, 11]), False), StateShape(page_size, 1, True)
    state_shape = rng.choice([None, window, recurrent])
    has_tiers, cluster.store.fault_rate = rng.random() < 0.4, rng.choice([0, 0.02, 0.2])
    for _ in range(rng.randint(2, 4)):
        add_random_worker(cluster, page_size, state_shape, has_tiers)
    prefixes = [rng.choices(range(VOCAB_SIZE), k=24) for _ in range(2)]
    span_s = rng.choice([0.01, 0.2, 1])

    clients = [Client(cluster, random_request(rng, f"r{n}", prefixes)) for n in range(rng.choice(REQUEST_COUNTS))]
    for client in clients:
        start = rng.uniform(0, span_s)
        clock.at(start, partial(client.start, may_be_refused=True))
        if rng.random() < 0.2:
            clock.at(start + 10 * cluster.delay(), client.leave)

    def break_a_link():
        if cluster.links:
            cluster.break_link(rng.choice(list(cluster.links.values())))

    def restart_a_worker():
        cluster.restart(worker := rng.choice(cluster.workers))
        for client in clients:
            client.on_death(worker)

    faults = rng.choices([break_a_link, restart_a_worker], k=rng.choice([0, 1, 3]))
    for fault in faults:
        clock.at(rng.uniform(0, span_s + 0.3), fault)

    clock.run()
    assert all(client.ending for client in clients), "a request hung"
    # Only a side whose other half was lost before they met is left to its timeout.
    if faults or any(client.ending == "left" for client in clients):
        cluster.expire(BOOTSTRAP_TIMEOUT_S)
    for client in clients:
        answer, scores = reference_answer(client.request)
        expected = answer if client.ending in ("stop", "length") else answer[: len(client.made)]
        assert client.made == expected, "a wrong token"
        first_try, workers = client.tries[0]
        outputs = [effect for effect in workers[-1].ends[first_try.id] if isinstance(effect, Output)]
        assert all(list(output.prompt.logprobs) == scores for output in outputs)
    for worker in cluster.workers:
        assert worker.core.is_idle and not worker.regions and worker.core.stats().used_pages == 0
        for effects in filter(None, worker.ends.values()):
            assert [isinstance(effect, Failure) or bool(effect.finish) for effect in effects].index(True) == len(
                effects
            ) - 1
    return cluster
