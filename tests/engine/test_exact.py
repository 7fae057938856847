"""Bitwise determinism on real weights: every way of serving gives the plain worker's bits."""

import pytest
from msgspec.structs import asdict

from tests.engine.answers import SAMPLINGS, ask, bits, make_cases, total
from tests.golden.cases import CASES as GOLDEN_CASES
from tests.golden.cases import SAMPLINGS as GOLDEN_SAMPLINGS
from tests.golden.cases import SEED, golden
from tests.servers import PLAIN_FLAGS, REAL_MODEL, serve, together, up

pytestmark = pytest.mark.slow

CASES = make_cases([(0, 1), (0, 16), (32, 0), (32, 1), (47, 9), (290, 20), (290, 3), (0, 70)])
SHORT_CASES = [([1000 + number] * 20, sampling) for number, sampling in enumerate(SAMPLINGS)]


@pytest.fixture(scope="module")
def expected(plain):
    answers = [ask(plain, case) for case in CASES]
    assert total(answers, "completion_tokens") == 40 * len(CASES) and total(answers, "cached_tokens") == 0
    return bits(answers)


def test_the_split_serves_the_golden_answers(split):
    case = GOLDEN_CASES["smollm2"]
    for name, prompt in case.prompts.items():
        params = asdict(GOLDEN_SAMPLINGS[name]) | {"logit_bias": None, "sampling_seed": SEED, "ignore_eos": True}
        scores = split.generate(prompt, max_new_tokens=case.new_tokens, **params)["meta_info"]["output_token_logprobs"]
        logprobs, tokens, _ = map(list, zip(*scores, strict=True))
        assert {"tokens": tokens, "logprobs": logprobs} == golden("smollm2")[name]


def test_batched_overlapped_then_cached(unified, expected):
    assert bits(together(lambda case: ask(unified, case), CASES)) == expected
    again = together(lambda case: ask(unified, case), CASES)
    assert bits(again) == expected
    assert total(again, "cached_tokens") == sum((len(prompt) - 1) // 16 * 16 for prompt, _ in CASES)


def test_split_cold_then_cached(split, expected):
    cold = together(lambda case: ask(split, case), CASES)
    assert bits(cold) == expected
    assert total(cold, "transferred_tokens") >= 290
    warm = together(lambda case: ask(split, case), CASES)
    assert bits(warm) == expected
    assert [answer["meta_info"]["transferred_tokens"] for answer in warm] == [len(p) % 16 for p, _ in CASES]


@pytest.mark.parametrize(
    "flags",
    [
        "--chunked-prefill-size 13 --page-size 7 --threads 2",
        "--page-size 1 --threads 1",
        "--page-size 64 --threads 3 --disable-overlap-schedule",
    ],
)
def test_chunk_page_and_thread_counts(flags, expected):
    with serve(REAL_MODEL, *flags.split()) as server:
        assert bits(together(lambda case: ask(server, case), CASES)) == expected


@pytest.fixture(scope="module")
def expected_of_short(plain):
    return bits(ask(plain, case) for case in SHORT_CASES)


@pytest.mark.parametrize("launch", [serve, up])
@pytest.mark.parametrize("flags", [(), ("--disable-radix-cache",)])
def test_retracted(launch, flags, expected_of_short):
    with launch(REAL_MODEL, "--max-total-tokens", 128, "--page-size", 4, *flags) as server:
        answers = together(lambda case: ask(server, case), SHORT_CASES)
    assert total(answers, "num_retractions") > 0
    assert (total(answers, "transferred_tokens") > 0) == (launch is up)
    assert bits(answers) == expected_of_short


def test_decode_computes_no_prompt_token_that_prefill_sent(split):
    prefill, decode = split.worker("prefill"), split.worker("decode")
    before = prefill.stats()["computed_tokens"], decode.stats()["computed_tokens"]
    answer = split.generate(list(range(40000, 40300)), max_new_tokens=5, ignore_eos=True)
    assert answer["meta_info"]["transferred_tokens"] == 300
    assert prefill.stats()["computed_tokens"] - before[0] == 300
    assert decode.stats()["computed_tokens"] - before[1] == 4  # the first token came with the commit


def test_requests_behind_one_cold_prefix_compute_it_once(server, split):
    prefill = split.worker("prefill") if server is split else server
    before = prefill.stats()["computed_tokens"]
    together(lambda last: server.generate([*range(41000, 41320), last], max_new_tokens=1), range(6))
    assert prefill.stats()["computed_tokens"] - before == 320 + 6


def test_int8_is_exact_too():
    int8 = (REAL_MODEL, "--quantization", "int8")
    with (
        serve(*int8, *PLAIN_FLAGS) as plain,
        up(*int8, "--chunked-prefill-size", 50, "--max-total-tokens", 400) as split,
    ):
        assert "/int8/" in plain.ok("/server_info")["numerics_id"]
        answers = together(lambda case: ask(split, case), CASES)
        assert bits(answers) == bits(ask(plain, case) for case in CASES)
    assert total(answers, "transferred_tokens") > 0
