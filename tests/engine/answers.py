"""A fixed set of greedy and seeded requests, and ways to compare their answers."""

import random

import pytest

from tests.servers import together, wait_until

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "sampling_seed": 1},
    {"temperature": 1.2, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "sampling_seed": 2},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
]


def make_cases(lengths):
    """A prompt and its sampling parameters for each pair of lengths: of the shared prefix, and of the rest."""
    rng = random.Random(0)
    shared = [rng.randrange(1000, 30000) for _ in range(max(prefix for prefix, _ in lengths))]
    return [
        (shared[:prefix] + [rng.randrange(1000, 30000) for _ in range(own)], SAMPLINGS[number % len(SAMPLINGS)])
        for number, (prefix, own) in enumerate(lengths)
    ]


CASES = make_cases([(0, 1), (0, 16), (32, 0), (47, 9), (150, 20), (150, 3), (0, 70)])


def ask(server, case):
    prompt, sampling = case
    return server.generate(prompt, max_new_tokens=40, ignore_eos=True, **sampling)


def bits(answers):
    return [(answer["text"], answer["meta_info"]["output_token_logprobs"]) for answer in answers]


def total(answers, count):
    return sum(answer["meta_info"][count] for answer in answers)


def ask_all(server):
    return together(lambda case: ask(server, case), CASES)


def assert_near(answers, plain):
    """The plain worker scores each answer, so that a near tie that went the other way does not matter."""
    for (prompt, _), answer in zip(CASES, answers, strict=True):
        body = {"input_ids": prompt + answer["output_ids"], "sampling_params": {"max_new_tokens": 0}}
        scored = plain.ok("/generate", body | {"return_logprob": True, "logprob_start_len": 0})
        expected = [entry[0] for entry in scored["meta_info"]["input_token_logprobs"][len(prompt) :]]
        found = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
        assert len(found) == 40 and found == pytest.approx(expected, abs=0.02)


def release_when_loaded(server, count):
    """Tiny models are so quick that requests would otherwise hardly overlap."""
    wait_until(lambda: server.workers("decode")[0]["load"] == count)
    server.ok("/continue_generation", b"")
