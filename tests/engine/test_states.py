"""Bitwise determinism with sliding windows, MoE, MLA and recurrent state, on tiny random checkpoints."""

import os
import signal
import subprocess
from collections import deque

import pytest

from tests.checkpoints import STATE_FAMILIES, write_tiny
from tests.engine.answers import CASES, SAMPLINGS, ask, ask_all, bits, release_when_loaded, total
from tests.servers import BATON, PLAIN_FLAGS, Pair, serve, together, up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=STATE_FAMILIES)
def model(request, tiny_family):
    return tiny_family(request.param)


@pytest.fixture(scope="module")
def reference(model):
    with serve(model, *PLAIN_FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def expected(reference):
    return bits(ask(reference, case) for case in CASES)


def test_batched_chunked_and_cached(model, expected):
    with serve(model, "--chunked-prefill-size=13", "--page-size=7", "--threads=2") as server:
        assert bits(ask_all(server)) == expected
        again = ask_all(server)
        assert bits(again) == expected
        assert total(again, "cached_tokens") == sum((len(prompt) - 1) // 7 * 7 for prompt, _ in CASES)


def test_split_and_retracted(model, reference, expected):
    with up(model, "--max-total-tokens=260", "--page-size=4", "--chunked-prefill-size=50") as server:
        cases = [([1000 + number] * 2, sampling) for number, sampling in enumerate(SAMPLINGS * 4)]
        server.ok("/pause_generation", {"mode": "in_place"})
        answers = together(
            lambda case: ask(server, case) if case else release_when_loaded(server, len(cases)), [*cases, None]
        )[:-1]
        assert bits(answers) == bits(ask(reference, case) for case in cases)
        assert total(answers, "num_retractions") > 0 and total(answers, "transferred_tokens") == 2 * len(cases)
        assert bits(ask_all(server)) == bits(ask_all(server)) == expected


@pytest.fixture(scope="module")
def int8(model):
    """A plain worker and a split."""
    flag = "--quantization=int8"
    with serve(model, flag, *PLAIN_FLAGS) as plain, up(model, flag, "--chunked-prefill-size=50") as split:
        yield plain, split


def test_int8(int8):
    plain, split = int8
    answers = ask_all(split)
    assert bits(answers) == bits(ask(plain, case) for case in CASES)
    assert total(answers, "transferred_tokens") > 150


def test_failover(int8):
    plain, split = int8
    params = {"max_new_tokens": 1000, "ignore_eos": True, "sampling_seed": 1}
    body = {"input_ids": CASES[3][0], "sampling_params": params, "return_logprob": True}
    decode, events = split.workers("decode")[0]["pid"], split.events("/generate", body)
    for _ in range(50):
        next(events)
    os.kill(decode, signal.SIGKILL)
    assert bits(deque(events, maxlen=1)) == bits([plain.ok("/generate", body)])
    assert "is to be resumed" in split.log


def test_the_torch_backend_hands_over_to_the_cpu_backend(model, reference):
    """Each reads the other's pages, so their layouts are one."""
    body = {"input_ids": CASES[4][0], "sampling_params": {"max_new_tokens": 30, "temperature": 0, "ignore_eos": True}}
    body["return_logprob"] = True
    wanted = reference.ok("/generate", body)["meta_info"]["output_token_logprobs"]
    flags = ["--backend=torch", "--chunked-prefill-size=50", "--max-total-tokens=1024"]
    with Pair(model, flags) as pair:
        for _ in ("cold", "cached"):
            for _, answer in [pair.call_both("/generate", body)[1], pair.prefill.call("/generate", body)]:
                found = answer["meta_info"]["output_token_logprobs"]
                assert [entry[1] for entry in found] == [entry[1] for entry in wanted]
                assert [entry[0] for entry in found] == pytest.approx([entry[0] for entry in wanted], abs=0.02)


@pytest.mark.parametrize(
    ("family", "dtype"), [("granitemoehybrid", "float32"), ("qwen3_next", "bfloat16"), ("qwen3_next", "float16")]
)
def test_a_second_turn_reuses_recurrent_state_and_equals_a_cold_run(tiny_family, family, dtype):
    model, flag = tiny_family(family), f"--mamba-ssm-dtype={dtype}"
    with serve(model, flag, *PLAIN_FLAGS) as plain, serve(model, flag, "--chunked-prefill-size=37") as server:
        prompt, sampling = CASES[4]
        first = ask(server, (prompt, sampling))
        second = ([*prompt, *first["output_ids"], 7, 8, 9], sampling)
        answer = ask(server, second)
        assert answer["meta_info"]["cached_tokens"] == (len(prompt) + 39) // 16 * 16
        assert bits([answer]) == bits([ask(plain, second)])
        assert server.ok("/server_info")["fingerprint"]["mamba_ssm_dtype"] == dtype


def test_a_grammar_where_the_tokenizer_has_more_tokens_than_the_model(tmp_path):
    with serve(write_tiny("gemma3", tmp_path, vocab_size=49151)) as server:
        assert server.generate("Pick", regex="(yes|no)")["text"] in ("yes", "no")


def test_a_model_with_per_layer_embeddings_takes_no_embeddings(tiny_family):
    with serve(tiny_family("gemma4")) as server:
        status, refusal = server.call("/generate", {"input_embeds": [[0.5] * 64]})
    assert status == 400 and "needs tokens" in str(refusal)


def test_a_windowed_model_outgrows_its_pool(tiny_family):
    model, params = tiny_family("mistral"), {"max_new_tokens": 300, "ignore_eos": True, "sampling_seed": 1}
    with serve(model, *PLAIN_FLAGS) as plain, up(model, "--max-total-tokens=96") as small:
        prompt = list(range(1000, 1700))
        assert bits([small.generate(prompt, **params)]) == bits([plain.generate(prompt, **params)])
        assert small.worker("decode").stats()["total_tail_pages"] == 6


@pytest.mark.parametrize("flag", ["--mamba-ssm-dtype=float16", "--swa-full-tokens-ratio=0.2"])
def test_a_flag_for_another_kind_of_state_is_refused(tiny_model, flag):
    done = subprocess.run([*BATON, "serve", "--model-path", tiny_model, flag], capture_output=True, text=True)
    assert done.returncode and f"{flag.partition('=')[0]} does nothing for this model" in done.stderr
