"""The cpu backend with its default float16 KV against float32 transformers, on a trained model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from baton.core.step import LogprobOptions, Readout, Segment, StepPlan, pending_token
from baton.models.checkpoint import open_checkpoint
from tests.backends.driving import GREEDY, open_runner, run
from tests.checkpoints import REAL_MODEL

NEAR_TIE = 0.05
MEAN_ERROR_LIMIT = 0.002
CHUNK_TOKENS = 256
NEW_TOKENS = 32

ROOT = Path(__file__).parents[2]
PROMPTS = {
    "question": "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "story": (
        "The ferry left an hour late, and by the time it cleared the harbour wall the fog had come down so "
        "thickly that Marta could no longer see the bow. She found a seat near the engine room, where it was "
        "warm, and opened the letter that her brother had sent in March. It began, as his letters always did,"
    ),
    "code": "def merge_sorted(left: list[int], right: list[int]) -> list[int]:\n",
    "licence": " ".join((ROOT / "LICENSE").read_text().split()),
}


@pytest.fixture(scope="module")
def checkpoint():
    return open_checkpoint(REAL_MODEL)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def runner(checkpoint):
    with open_runner("cpu", checkpoint) as runner:
        yield runner


@pytest.mark.parametrize("name", PROMPTS)
def test_greedy_tokens_and_logprobs_match_transformers(checkpoint, reference, runner, name):
    prompt = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(PROMPTS[name]).ids[:2000]
    pages, options = range(128), LogprobOptions(top=1)
    # Score the prompt's own tokens, then go on greedily.
    plans = []
    for start in range(0, len(prompt), CHUNK_TOKENS):
        chunk, following = prompt[start : start + CHUNK_TOKENS], [*prompt[start + 1 :], None]
        readouts = [Readout(row, GREEDY, given_token=following[row], logprobs=options) for row in range(len(chunk))]
        plans.append(StepPlan((Segment(start, chunk, pages),), tuple(readouts)))
    for position in range(len(prompt), len(prompt) + NEW_TOKENS):
        segment = Segment(position, [pending_token(len(plans[-1].readouts) - 1)], pages)
        plans.append(StepPlan((segment,), (Readout(0, GREEDY, logprobs=options),)))
    results = run(runner, *plans)
    tokens = [token for result in results for token in result.tokens]
    logprobs = [found for result in results for found in result.logprobs]

    with torch.no_grad():
        expected = reference(torch.tensor([[prompt[0], *tokens[:-1]]])).logits[0].log_softmax(1).numpy()
    positions = np.arange(len(tokens))
    errors = np.abs(expected[positions, tokens] - [found.chosen for found in logprobs])
    leads = expected.max(axis=1) - expected[positions, [found.top[0][0] for found in logprobs]]
    print(
        f"{name}: {len(prompt)} prompt tokens, mean error {errors.mean():.5f}, largest {errors.max():.5f}, "
        f"{np.count_nonzero(leads)} of {len(tokens)} greedy tokens differ, largest lead {leads.max():.5f}"
    )
    assert leads.max() < NEAR_TIE
    assert errors.mean() < MEAN_ERROR_LIMIT
