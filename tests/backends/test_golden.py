"""Every instruction set and every layout of ranks gives the golden answers, bit for bit."""

import json

import pytest

from baton.backends.cpu import _native
from baton.layout.parallel import Parallelism
from tests.golden.cases import ANSWERS, CASES, compute, golden
from tests.golden.rewrite import rewrite

TINY = [name for name, case in CASES.items() if not case.is_real]
WITH_EXPERTS = [
    name
    for name in TINY
    if name.startswith(("deepseek", "qwen3_next", "gemma4", "gpt_oss", "nemotron")) and "state" not in name
]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.fast] * (name in TINY)) for name in CASES])
def test_every_instruction_set(name, instruction_set, tmp_path):
    assert compute(CASES[name], tmp_path) == golden(name)


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("sizes", [Parallelism(2), Parallelism(4, pipeline=2)], ids=["tp2", "tp4-pp2"])
def test_tensor_parallel_ranks(name, sizes, tmp_path):
    assert compute(CASES[name], tmp_path, sizes) == golden(name)


@pytest.mark.parametrize("name", WITH_EXPERTS)
@pytest.mark.parametrize(
    ("tensor", "data", "expert"), [(2, 1, 2), (4, 1, 2), (1, 2, 2), (1, 3, 1), (2, 2, 2), (2, 2, 4)]
)
def test_expert_parallel_ranks(name, tensor, data, expert, tmp_path):
    sizes = Parallelism(tensor, data=data, expert=expert, shares_experts=data > 1)
    assert compute(CASES[name], tmp_path, sizes) == golden(name)


def test_real_weights_on_three_ranks(tmp_path):
    assert compute(CASES["smollm2"], tmp_path, Parallelism(3)) == golden("smollm2")


def test_the_file_is_of_this_kernel_version_and_these_cases():
    content = json.loads(ANSWERS.read_text())
    assert (content["kernel_version"], list(content["answers"])) == (_native.KERNEL_VERSION, list(CASES))


def test_an_answer_is_rewritten_only_for_a_new_kernel_version(tmp_path):
    path, cases = tmp_path / "answers.json", {name: CASES[name] for name in ("llama", "gpt2")}
    path.write_text(json.dumps({"kernel_version": _native.KERNEL_VERSION, "answers": {"llama": golden("llama-kv32")}}))
    with pytest.raises(SystemExit, match="the answers of llama have changed"):
        rewrite(path, cases)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"kernel_version": _native.KERNEL_VERSION - 1}))
    rewrite(path, cases)
    assert json.loads(path.read_text())["answers"] == {name: golden(name) for name in cases}
