"""Quantized weights and KV under running workers: as exact as any other, and updated only in their own formats."""

import shutil

import pytest
from safetensors.torch import load_file, save

from tests.adapters import write_adapter
from tests.checkpoints import write_tiny
from tests.engine.answers import CASES, ask, ask_all, bits, total
from tests.gguf_files import COMMON_TYPES, write_gguf
from tests.packed_files import write_packed
from tests.servers import PLAIN_FLAGS, serve, up

pytestmark = pytest.mark.slow

INT8_KV = "--kv-cache-dtype=int8"
SPLIT = ("--chunked-prefill-size=50", "--page-size=7", "--max-total-tokens=2048", "--threads=1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 160, "tie_word_embeddings": True}
    return write_tiny("llama", tmp_path_factory.mktemp("source"), **sizes)


@pytest.fixture(scope="module")
def gguf(folder):
    return write_gguf(folder, folder.parent / "mixed.gguf", COMMON_TYPES)


@pytest.fixture(scope="module")
def plain(gguf):
    with serve(gguf, INT8_KV, *PLAIN_FLAGS) as server:
        yield server


def test_a_gguf_file_with_int8_kv_through_the_split_ranks_and_a_tier(gguf, plain, tmp_path):
    expected, tier = bits(ask(plain, case) for case in CASES), f"--hicache-storage-path={tmp_path / 'kv'}"
    with up(gguf, INT8_KV, *SPLIT, "--prefill-tp-size=2", "--enable-hierarchical-cache", tier) as server:
        answers = ask_all(server)
        assert bits(answers) == expected and total(answers, "transferred_tokens") > 150
        server.worker("prefill").wait_until_idle()
        server.ok("/flush_cache")
        again = ask(server, CASES[4])
        assert bits([again]) == [expected[4]] and again["meta_info"]["cached_tokens"] == 168
        chat = {"messages": [{"role": "user", "content": "Yes or no?"}], "regex": "(yes|no)", "seed": 1}
        replies = [each.ok("/v1/chat/completions", chat)["choices"] for each in (server, plain)]
        assert replies[0] == replies[1] and replies[0][0]["message"]["content"] in ("yes", "no")


def test_act_order_experts_through_the_split(tiny_family, tmp_path):
    source = shutil.copytree(tiny_family("deepseek_v3"), tmp_path / "source")
    model = write_packed(source, tmp_path / "gptq", "gptq", desc_act=True)
    with serve(model, INT8_KV, *PLAIN_FLAGS) as reference, up(model, INT8_KV, *SPLIT, "--ep-size=2") as server:
        answers = ask_all(server)
        assert bits(answers) == bits(ask(reference, case) for case in CASES)
        assert total(answers, "transferred_tokens") > 150


def test_an_adapter_of_the_original_model_fits_the_file(folder, plain, tmp_path):
    plain.ok("/load_lora_adapter", {"lora_name": "tuned", "lora_path": str(write_adapter(folder, tmp_path))})
    body = {"input_ids": CASES[1][0], "sampling_params": {"temperature": 0, "max_new_tokens": 8}}
    assert (
        plain.ok("/generate", body | {"lora_path": "tuned"})["output_ids"] != plain.ok("/generate", body)["output_ids"]
    )


def test_an_update_must_keep_each_tensors_format(folder, gguf, plain, tmp_path):
    def push(name):
        content = save({name: 2 * load_file(folder / "model.safetensors")[name]})
        return plain.call("/update_weights_from_tensor", content, headers={"Content-Type": "application/octet-stream"})

    before = bits([ask(plain, CASES[1])])
    status, reply = push("model.layers.0.self_attn.q_proj.weight")
    assert status == 400 and "q_proj.weight is served as Q4_0, which cannot take pushed values" in str(reply)
    other = write_gguf(shutil.copytree(folder, tmp_path / "other"), tmp_path / "other.gguf", ["Q8_0"])
    status, reply = plain.call("/update_weights_from_disk", {"model_path": str(other)})
    assert status == 400 and "is Q8_0, and the served model's is" in str(reply)
    assert bits([ask(plain, CASES[1])]) == before
    assert push("model.norm.weight")[0] == 200 and bits([ask(plain, CASES[1])]) != before
    plain.ok("/update_weights_from_disk", {"model_path": str(gguf), "load_format": "gguf"})
    assert bits([ask(plain, CASES[1])]) == before
