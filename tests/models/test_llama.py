"""Both backends against float32 transformers, on tiny random checkpoints."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.core.step import Segment, StepPlan
from baton.models.checkpoint import open_checkpoint
from tests.backends.driving import open_runner, read_logprobs, requested_logprobs, run
from tests.checkpoints import write_tiny_llama

VOCAB_SIZE = 211
TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=150)
LINEAR = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "bfloat16": {},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "untied": {"tied": False},
    "sharded": {"sharded": True, "tied": False},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no grouping": {"num_key_value_heads": 4},
    "own head_dim": {"head_dim": 26, "num_key_value_heads": 1},
    "large epsilon": {"rms_norm_eps": 0.1},
    "linear rope": {"rope_parameters": LINEAR},
    "llama3 rope": {"rope_parameters": LLAMA3},
}


def baton_logprobs(backend, folder):
    plans = [
        StepPlan(
            (Segment(start, TOKENS[start:end], range(10)),),
            read_logprobs(range(end - start), range(VOCAB_SIZE)),
        )
        for start, end in [(0, 100), (100, 149), (149, 150)]
    ]
    with open_runner(backend, open_checkpoint(str(folder)), kv_dtype="float32") as runner:
        return requested_logprobs(run(runner, *plans))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(tmp_path, variant, backend):
    write_tiny_llama(tmp_path, vocab_size=VOCAB_SIZE, **VARIANTS[variant])
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        if backend == "cpu" and variant == "float32":
            for parameter in reference.parameters():
                if parameter.dim() == 2:
                    parameter.copy_(parameter.half())  # as the cpu backend keeps matrices
        expected = reference(torch.tensor([TOKENS])).logits[0].log_softmax(1).numpy()
    np.testing.assert_allclose(baton_logprobs(backend, tmp_path), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("rope", [LINEAR, LLAMA3])
def test_older_spellings_of_rope_mean_the_same(tmp_path, rope, type_key):
    write_tiny_llama(tmp_path, vocab_size=VOCAB_SIZE, rope_parameters=rope)
    shape, logprobs = open_checkpoint(str(tmp_path)).shape, baton_logprobs("cpu", tmp_path)

    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    scaling[type_key] = scaling.pop("rope_type")
    config |= {"rope_theta": int(scaling.pop("rope_theta")), "rope_scaling": scaling, "head_dim": None}
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert open_checkpoint(str(tmp_path)).shape == shape
    assert np.array_equal(baton_logprobs("cpu", tmp_path), logprobs)


def test_weights_id_follows_the_values_and_not_the_files(tmp_path):
    def weights_id(name, **options):
        folder = write_tiny_llama(tmp_path / name, vocab_size=VOCAB_SIZE, **options)
        with open_runner("cpu", open_checkpoint(str(folder))) as runner:
            return runner.weights_id

    assert weights_id("single") == weights_id("sharded", sharded=True) != weights_id("other", seed=1)
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
