"""Tiny random models, split between two workers on a GPU, against float32 transformers. A rehearsal takes two."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch

from baton.runtime.machine import usable_cores
from tests.checkpoints import FAMILIES
from tests.gpu.offline import IS_REHEARSAL, NEEDS_GPU, write_offline
from tests.models.reference import VOCAB_SIZE, load_reference, reference_logprobs
from tests.servers import Server, together

DEVICE = "cpu" if IS_REHEARSAL else "cuda"
PROMPT_LENGTHS, ANSWER_TOKENS = ([70, 17, 2], 4) if IS_REHEARSAL else ([700, 150, 33, 16, 2], 40)
FLOAT32_LIMIT = 2e-3  # for every log probability
NARROW_LIMIT = 0.05  # for their median: in 16 bits a token may go to another expert
MOST_AT_ONCE = 8

pytestmark = NEEDS_GPU


class Case(NamedTuple):
    family: str
    dtype: str = "float32"
    flags: tuple[str, ...] = ()


CASES = [
    Case("llama", "float16", ("--disaggregation-transfer-backend=tcp",)),
    *map(Case, FAMILIES),
    *(Case(family, "auto") for family in ("gemma3", "deepseek_v3", "qwen3_next")),
]
if torch.cuda.device_count() > 1:
    CASES.append(Case("qwen3_moe", flags=("--prefill-tp-size=2", "--decode-pp-size=2")))
PROMPTS = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in PROMPT_LENGTHS]


def serve_and_ask(case, folder):
    """The prompts at once and greedily; and then again, from the cache and sampled."""
    flags = [f"--device={DEVICE}", f"--dtype={case.dtype}", "--attention-backend=triton", "--handoff=always"]
    flags += [f"--kv-cache-dtype={case.dtype}"]  # the GPU's default, but not that of a rehearsal
    flags += ["--max-total-tokens=4096", "--chunked-prefill-size=64", "--max-running-requests=4", "--threads=1"]
    with Server("up", "--model-path", folder, *flags, *case.flags) as server:

        def ask_all(**sampling):
            sampling |= {"max_new_tokens": ANSWER_TOKENS, "ignore_eos": True}
            return together(lambda prompt: server.generate(prompt, **sampling), PROMPTS)

        greedy, sampled = ask_all(temperature=0), ask_all(temperature=1, top_k=20)
        return server.worker("decode").ok("/server_info"), greedy, sampled


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Of the selected cases, several at a time, since most of a run is the start of its processes."""
    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    families = {case.family for case in cases}
    folders = {family: write_offline(family, tmp_path_factory.mktemp(family), VOCAB_SIZE) for family in families}
    with ThreadPoolExecutor(min(max(usable_cores() // 2, 1), MOST_AT_ONCE)) as pool:
        yield {case: (folders[case.family], pool.submit(serve_and_ask, case, folders[case.family])) for case in cases}
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("case", CASES[:1], ids=str)
def test_the_first_answer(runs, case):
    check(runs, case)


@pytest.mark.parametrize(
    "case", CASES[1:2] if IS_REHEARSAL else CASES[1:], ids=lambda case: " ".join([*case[:2], *case.flags])
)
def test_every_family(runs, case):
    check(runs, case)


def check(runs, case):
    folder, run = runs[case]
    info, greedy, sampled = run.result()
    assert (info["device"], info["dtype"]) == (DEVICE, "bfloat16" if case.dtype == "auto" else case.dtype)
    assert info["cuda_graph_max_bs"] == 4
    assert sum(answer["meta_info"]["transferred_tokens"] for answer in greedy) == sum(PROMPT_LENGTHS)
    assert sampled[0]["meta_info"]["cached_tokens"] > 0

    reference, errors = load_reference(folder), []
    for prompt, answer in zip(PROMPTS * 2, greedy + sampled, strict=True):
        tokens = answer["output_ids"]
        assert len(tokens) == ANSWER_TOKENS
        rows = reference_logprobs(reference, prompt + tokens)[len(prompt) - 1 : -1]
        expected = rows[range(len(tokens)), tokens]
        errors.append(abs(np.array([each[0] for each in answer["meta_info"]["output_token_logprobs"]]) - expected))
        if answer in greedy:
            errors[-1] = np.maximum(errors[-1], (rows.max(1) - expected) / 2)  # either of a near tie may be off
    if case.dtype == "float32":
        assert np.max(errors) < FLOAT32_LIMIT
    else:
        assert np.median(errors, axis=1).max() < NARROW_LIMIT
