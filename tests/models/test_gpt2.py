"""GPT-2 as it was published: float32 weights, no prefix on their names, and no chat template."""

import openai
import pytest
from tokenizers import Tokenizer

import baton
from baton.checkpoint.hub import find_folder
from tests.models.prompts import PROMPTS
from tests.models.reference import assert_near, load_reference, reference_logprobs, round_matrices
from tests.servers import serve

GPT2 = "openai-community/gpt2"
LIMIT = 0.02
POSITIONS = 1024
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(find_folder(GPT2) / "tokenizer.json"))


@pytest.fixture(scope="module")
def gpt2():
    with serve(GPT2) as server:
        yield server


def test_the_torch_backend_matches_transformers(tokenizer):
    tokens = tokenizer.encode(PROMPTS["story"]).ids
    with baton.Engine(model_path=GPT2, backend="torch") as engine:
        reply = engine.generate(
            input_ids=tokens, sampling_params={"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0
        )
    found = [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
    expected = reference_logprobs(load_reference(find_folder(GPT2)), tokens[:-1])
    assert_near(found, expected[range(len(expected)), tokens[1:]], LIMIT)


def test_a_completion_that_uses_every_position_matches_transformers(gpt2, tokenizer):
    prompt = tokenizer.encode(PROMPTS["licence"]).ids[: POSITIONS - NEW_TOKENS]
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "echo": True, "logprobs": 0}
    [choice] = gpt2.client.completions.create(model=GPT2, prompt=tokenizer.decode(prompt), **options).choices
    tokens = prompt + gpt2.generate(prompt, max_new_tokens=NEW_TOKENS, temperature=0)["output_ids"]
    assert choice.text == tokenizer.decode(tokens)

    reference = load_reference(find_folder(GPT2))
    unrounded = reference_logprobs(reference, tokens[:-1])
    # Rounding this model's head to float16 alone moves a log probability by up to 0.024.
    expected = reference_logprobs(round_matrices(reference), tokens[:-1])
    assert_near(choice.logprobs.token_logprobs[1:], expected[range(len(expected)), tokens[1:]], LIMIT)
    assert tokens[len(prompt) :] == unrounded[len(prompt) - 1 :].argmax(axis=1).tolist()
    errors = abs(unrounded[range(len(unrounded)), tokens[1:]] - choice.logprobs.token_logprobs[1:])
    assert (errors < LIMIT).mean() > 0.99


def test_chat_is_refused_with_the_remedy(gpt2):
    with pytest.raises(openai.BadRequestError, match=r"no chat template.*/v1/completions"):
        gpt2.client.chat.completions.create(model=GPT2, messages=[{"role": "user", "content": "Hello"}])
