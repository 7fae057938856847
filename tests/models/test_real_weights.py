"""The cpu backend with its default float16 KV against float32 transformers, on a trained model."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import LogprobOptions, SampleRow, Segment, StepPlan, pending_token
from tests.backends.driving import GREEDY, open_runner, run
from tests.checkpoints import REAL_MODEL
from tests.models.prompts import PROMPTS

pytestmark = pytest.mark.slow

NEAR_TIE = 0.05
MEAN_ERROR_LIMIT, INT8_MEAN_ERROR_LIMIT = 0.002, 0.04
CHUNK_TOKENS = 256
NEW_TOKENS = 47


@pytest.fixture(scope="module")
def checkpoint():
    return open_checkpoint(REAL_MODEL)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint.path, dtype=torch.float32)


def compare_with_transformers(checkpoint, reference, runner, name):
    """For each token, the error of its log probability, and how far the reference's best leads our best."""
    prompt = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json")).encode(PROMPTS[name]).ids[:2000]
    pages, options = range(128), LogprobOptions(top=1)
    # Score the prompt's own tokens, then go on greedily.
    plans = []
    for start in range(0, len(prompt), CHUNK_TOKENS):
        chunk, following = prompt[start : start + CHUNK_TOKENS], [*prompt[start + 1 :], None]
        sample_rows = [
            SampleRow(row, GREEDY, given_token=following[row], logprobs=options) for row in range(len(chunk))
        ]
        plans.append(StepPlan((Segment(start, chunk, pages),), tuple(sample_rows)))
    for position in range(len(prompt), len(prompt) + NEW_TOKENS):
        segment = Segment(position, [pending_token(len(plans[-1].sample_rows) - 1)], pages)
        plans.append(StepPlan((segment,), (SampleRow(0, GREEDY, logprobs=options),)))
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
    return errors, leads


@pytest.mark.parametrize("name", PROMPTS)
def test_greedy_tokens_and_logprobs_match_transformers(checkpoint, reference, name):
    with open_runner("cpu", checkpoint) as runner:
        errors, leads = compare_with_transformers(checkpoint, reference, runner, name)
    assert leads.max() < NEAR_TIE
    assert errors.mean() < MEAN_ERROR_LIMIT


def test_the_default_model_matches_transformers():
    granite = open_checkpoint("ibm-granite/granite-4.0-350m")
    reference = AutoModelForCausalLM.from_pretrained(granite.path, dtype=torch.float32)
    with open_runner("cpu", granite) as runner:
        errors, leads = compare_with_transformers(granite, reference, runner, "story")
    assert leads.max() < NEAR_TIE
    assert errors.mean() < MEAN_ERROR_LIMIT


def test_int8_logprobs_stay_near(checkpoint, reference):
    with open_runner("cpu", checkpoint, quantization="int8") as runner:
        errors = [compare_with_transformers(checkpoint, reference, runner, name)[0] for name in PROMPTS]
    every, generated = np.concatenate(errors), np.concatenate([each[-NEW_TOKENS - 1 :] for each in errors])
    print(f"int8: mean error {every.mean():.4f} over all tokens, {generated.mean():.4f} over the generated ones")
    assert max(every.mean(), generated.mean()) <= INT8_MEAN_ERROR_LIMIT
