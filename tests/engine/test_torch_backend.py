"""The cpu backend's serving tests, on the torch backend through the split. Its answers are near, and not equal."""

import os
import signal
from collections import deque

import pytest

from tests.checkpoints import STATE_FAMILIES, write_tiny
from tests.engine.answers import CASES, SAMPLINGS, ask, release_when_loaded, total
from tests.features import FEATURES, comparable, from_stream
from tests.servers import PLAIN_FLAGS, REAL_MODEL, serve, together, up

pytestmark = [pytest.mark.system, pytest.mark.slow]

TOLERANCE = 1e-3  # of a log probability
TIE = 1e-5
TOP_K = 8
VOCAB_SIZE = 1000  # which makes the plain sampler quick
WIDE_KV = "--kv-cache-dtype=float32"  # two near numbers may round apart in 16 bits
TORCH = ("--backend=torch", "--device=cpu", WIDE_KV)


def assert_near(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_near(*pair)
    else:
        assert found == (pytest.approx(expected, abs=TOLERANCE) if isinstance(expected, float) else expected)


def assert_follows(reference, cases, answers):
    """A draw among a random model's many even tokens may fall on a neighbour, so each answer is scored as it is."""
    for (prompt, sampling), answer in zip(cases, answers, strict=True):
        body = {"input_ids": prompt + answer["output_ids"], "return_logprob": True, "logprob_start_len": 0}
        scores = reference.ok("/generate", body | {"sampling_params": {"max_new_tokens": 0}})["meta_info"]
        assert_near(answer["meta_info"]["output_token_logprobs"], scores["input_token_logprobs"][len(prompt) :])
        if sampling["temperature"] == 0:
            assert_same_up_to_a_tie(answer, ask(reference, (prompt, sampling)))


def assert_same_up_to_a_tie(answer, expected):
    """The backends add in different orders, so two logits that differ only in their last bits may swap."""
    for own, other in zip(*(each["meta_info"]["output_token_logprobs"] for each in (answer, expected)), strict=True):
        if own[1] != other[1]:
            assert own[0] == pytest.approx(other[0], abs=TIE)
            return


@pytest.mark.parametrize("family", STATE_FAMILIES)
def test_every_kind_of_state_split_batched_chunked_cached_and_retracted(family, tmp_path):
    model = write_tiny(family, tmp_path, vocab_size=VOCAB_SIZE)
    short_cases = [([100 + number] * 2, sampling) for number, sampling in enumerate(SAMPLINGS * 4)]
    long_cases = [([token % VOCAB_SIZE for token in prompt], sampling) for prompt, sampling in CASES]
    flags = ("--max-total-tokens=260", "--page-size=4", "--chunked-prefill-size=50")
    with serve(model, WIDE_KV, *PLAIN_FLAGS) as reference, up(model, *TORCH, *flags) as server:
        server.ok("/pause_generation", {"mode": "in_place"})
        crowded = together(
            lambda case: ask(server, case) if case else release_when_loaded(server, 16), [*short_cases, None]
        )[:-1]
        assert total(crowded, "num_retractions") > 0 and total(crowded, "transferred_tokens") == 32
        answers = together(lambda case: ask(server, case), long_cases)
        assert total(answers, "transferred_tokens") > 150
        # Those evict each other's prefixes in some orders of arrival, so only a repeated prompt is sure to hit.
        repeated_cases = [long_cases[3]] * 2
        repeated = [ask(server, case) for case in repeated_cases]
        assert total(repeated[1:], "cached_tokens") > 0
        assert_follows(reference, short_cases + long_cases + repeated_cases, crowded + answers + repeated)


@pytest.fixture(scope="module")
def real():
    with (
        serve(REAL_MODEL, WIDE_KV) as reference,
        up(REAL_MODEL, *TORCH, "--handoff=auto", "--handoff-threshold=0") as server,
    ):
        yield reference, server


def with_top_k(path, body):
    """A draw among tokens of a chance in a million falls on a neighbour when a batch changes the last bits."""
    if "embed" in path or "encode" in path:
        return body
    if path != "/generate":
        return {"top_k": TOP_K} | body
    given = body["sampling_params"]
    is_batch = isinstance(given, list)
    params = [{"top_k": TOP_K} | each for each in (given if is_batch else [given])]
    return body | {"sampling_params": params if is_batch else params[0]}


def test_every_feature_on_real_weights(real):
    def whole(server, path, body):
        body = with_top_k(path, body)
        if server is real[0] or "embed" in path or "encode" in path:
            return comparable(server.ok(path, body))
        return comparable(
            from_stream(path, list(server.events(path, body | {"stream_options": {"include_usage": True}})))
        )

    expected, found = (together(lambda each, to=server: whole(to, *each), FEATURES.values()) for server in real)
    assert_near(found, expected)


def test_failover(real):
    reference, server = real
    params = {"max_new_tokens": 30, "ignore_eos": True, "temperature": 0}
    body = {"text": "The three laws of motion are", "sampling_params": params, "return_logprob": True}
    events = server.events("/generate", body)
    for _ in range(3):
        next(events)
    os.kill(server.workers("decode")[0]["pid"], signal.SIGKILL)
    assert_near(comparable(deque(events, maxlen=1)[0]), comparable(reference.ok("/generate", body)))
    assert "is to be resumed" in server.log
