"""A request whose numbers overflow fails by itself, and leaves nothing behind for others."""

import re

import pytest
from safetensors.torch import load_file, save_file

from baton import Engine
from baton.errors import RequestError
from tests.checkpoints import write_tiny, write_tiny_llama
from tests.servers import together, up

BAD, PREFIX = 77, list(range(10, 50))
SMALL = {"threads": 1, "max_total_tokens": 512, "chunked_prefill_size": 48}
GREEDY = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True, "logit_bias": {str(BAD): -100}}


def overflowing(folder, gain):
    """Only BAD has a value in the first dimension, and the first MLP multiplies that by `gain` squared."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][BAD, 0] = 1
    tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"][:, 0] = gain
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return overflowing(write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=100), 1e30)


def body(prompt, **params):
    return {"input_ids": prompt, "sampling_params": GREEDY | params, "return_logprob": True}


def bits(answer):
    return answer["meta_info"]["output_token_logprobs"]


BAD_BODIES = [
    body([*PREFIX, BAD]),
    body([*PREFIX, BAD], temperature=1),
    body([*PREFIX, BAD, *PREFIX]),  # in a chunk that computes no logits
    body([*PREFIX, BAD, 5], max_new_tokens=0) | {"logprob_start_len": 0},
    body(PREFIX, logit_bias={str(BAD): 100}),  # in its second token, which decode makes
]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_each_kind_of_request_fails_and_poisons_no_page(model, backend):
    with Engine(model, backend=backend, **SMALL) as engine:
        expected = engine.generate(**body([*PREFIX, 5]))["output_ids"]
        for bad in BAD_BODIES:
            engine.flush_cache()
            for _ in range(2):
                with pytest.raises(RequestError, match="not finite") as failure:
                    engine.generate(**bad)
                assert failure.value.status == 422
            assert engine.generate(**body([*PREFIX, 5]))["output_ids"] == expected
        with pytest.raises(RequestError, match="not finite"):
            engine.encode(input_ids=[BAD, 5])


def test_gemma_in_float16(tmp_path):
    folder = overflowing(write_tiny("gemma3", tmp_path, vocab_size=100), 1000)
    engine = Engine(folder, backend="torch", dtype="float16", **SMALL)
    with engine, pytest.raises(RequestError, match="use bfloat16"):
        engine.generate(**body([BAD, 5]))
    with Engine(folder, backend="torch", dtype="bfloat16", **SMALL) as engine:
        assert len(engine.generate(**body([BAD, 5]))["output_ids"]) == 6


def test_through_the_split_it_is_counted_once_and_neighbours_keep_their_bits(model):
    good = body([*PREFIX, 5], max_new_tokens=40)
    with up(model, "--threads=1", "--max-total-tokens=2048", "--chunked-prefill-size=48") as router:
        expected = bits(router.ok("/generate", good))
        replies = together(lambda each: router.call("/generate", each), [good, *BAD_BODIES, good])
        assert [status for status, _ in replies] == [200, *[422] * len(BAD_BODIES), 200]
        assert bits(replies[0][1]) == bits(replies[-1][1]) == bits(router.ok("/generate", good)) == expected
        metrics = "".join(router.worker(role).ok("/metrics") for role in ("prefill", "decode"))
        counts = re.findall(r"^sglang:num_non_finite_requests_total\S+ (\S+)", metrics, re.MULTILINE)
        assert list(map(float, counts)) == [len(BAD_BODIES) - 1, 1]
        router.wait_until_idle()
