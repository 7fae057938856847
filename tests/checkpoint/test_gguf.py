"""A GGUF file runs as transformers runs its dequantized weights, and a bad one gets one line with the cause."""

import random
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

import baton
from baton.backends.cpu.packing import packed_bytes
from baton.checkpoint.checkpoint import open_checkpoint
from baton.errors import SetupError
from baton.ops.trace import weights_of
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer
from tests import sentencepiece_model
from tests.checkpoints import FAMILIES, LONGROPE, write_tiny, write_weights
from tests.gguf_files import COMMON_TYPES, QUANTIZED_TYPES, write_gguf
from tests.gguf_fuzz import fuzz
from tests.hub import Hub
from tests.models.prompts import PROMPTS
from tests.models.reference import (
    VOCAB_SIZE,
    assert_near,
    assert_near_with_int8_inputs,
    baton_logprobs,
    load_reference,
    reference_logprobs,
)

WIDE = {"vocab_size": VOCAB_SIZE, "hidden_size": 256}  # K-quants come in rows of 256
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
DENSE, EXPERTS = {"intermediate_size": 160}, {"moe_intermediate_size": 64}
LATENT = {**EXPERTS, "qk_nope_head_dim": 32, "v_head_dim": 24}
# The format has no key for Mistral's window, or for Gemma's own scale of scores.
VARIANTS = {
    "llama": {
        **DENSE,
        "attention_bias": True,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED},
    },
    "mistral": {**DENSE, "sliding_window": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mixtral": {"intermediate_size": 64},
    "qwen2": {**DENSE, "tie_word_embeddings": True},
    "qwen3": {**DENSE, "rope_parameters": {"rope_type": "yarn", **STRETCHED}},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS,
    "gemma3": {**DENSE, "query_pre_attn_scalar": 32},
    "gpt2": {},
    "deepseek_v2": {**LATENT, "n_group": 2, "topk_group": 1, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {
        **LATENT,
        "rope_parameters": {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 0.7, **STRETCHED},
    },
    "qwen3_5": {**DENSE, "linear_value_head_dim": 64},
    "qwen3_5_moe": {**EXPERTS, "linear_value_head_dim": 64},
    "gemma4": {**DENSE, "hidden_size_per_layer_input": 32},
    "gemma4_moe": {**DENSE, **EXPERTS},
    "gpt_oss": {"intermediate_size": 64, "swiglu_limit": 7.0},
    "granite": DENSE,
    "granitemoe": {"intermediate_size": 64},
    "granitemoehybrid": {"intermediate_size": 64, "mamba_n_groups": 2},
    "nemotron_h": {**EXPERTS, "hybrid_override_pattern": "MEM*EM", "moe_latent_size": 32, "mamba_head_dim": 32},
    "smollm3": {**DENSE, "num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "glm4_moe": EXPERTS,
    "glm4_moe_lite": LATENT,
    "ministral3": {
        **DENSE,
        "rope_parameters": FAMILIES["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "phi3": {**DENSE, "num_attention_heads": 16, "original_max_position_embeddings": 64, "rope_parameters": LONGROPE},
    "lfm2": {"intermediate_size": 240},
    "lfm2_moe": EXPERTS,
}


@pytest.mark.parametrize("family", VARIANTS)
def test_every_family_as_f16_and_in_mixed_types(family, tmp_path):
    folder = write_weights(family, tmp_path, **WIDE | VARIANTS[family])
    plain = write_gguf(folder, tmp_path / "f16.gguf")
    assert_near(baton_logprobs("cpu", plain), reference_logprobs(load_reference(folder)), limit=1e-3)
    mixed, reference = write_gguf(folder, tmp_path / "mixed.gguf", COMMON_TYPES), load_reference(folder)
    assert_near(baton_logprobs("torch", mixed), reference_logprobs(reference), limit=1e-3)
    assert_near_with_int8_inputs(baton_logprobs("cpu", mixed), reference)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_weights("llama", tmp_path_factory.mktemp("wide"), **WIDE, intermediate_size=256)


@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
def test_every_type(wide, kind, tmp_path):
    folder = shutil.copytree(wide, tmp_path / "model")
    path = write_gguf(folder, tmp_path / "model.gguf", [kind])
    assert_near_with_int8_inputs(baton_logprobs("cpu", path), load_reference(folder))
    checkpoint = open_checkpoint(str(path))
    packed = sum(packed_bytes(checkpoint.reader(), weight) for weight in weights_of(checkpoint.model))
    assert kind not in COMMON_TYPES or 0.95 < packed / path.stat().st_size < 1.05


def test_experts_with_gate_and_up_in_one_tensor_and_a_draft_layer(tmp_path):
    def fuse(metadata, tensors):
        for layer in range(2):
            gate, up = (tensors.pop(f"blk.{layer}.ffn_{role}_exps.weight")[1] for role in ("gate", "up"))
            tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = "Q4_0", np.concatenate([gate, up], axis=1)
        tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
        metadata |= {"qwen3moe.block_count": 3, "qwen3moe.nextn_predict_layers": 1}

    folder = write_weights("qwen3_moe", tmp_path, vocab_size=VOCAB_SIZE, **EXPERTS)
    apart, fused = (
        write_gguf(folder, tmp_path / "a.gguf", ["Q4_0"]),
        write_gguf(folder, tmp_path / "b.gguf", ["Q4_0"], change=fuse),
    )
    assert_near(baton_logprobs("cpu", fused), baton_logprobs("cpu", apart), limit=0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return sentencepiece_model.write_model(tmp_path_factory.mktemp("small"))


@pytest.fixture
def write(small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "source")
    return lambda name="model.gguf", **options: write_gguf(folder, tmp_path / name, ["Q4_0", "Q8_0"], **options)


def load(path, **options):
    checkpoint = open_checkpoint(str(path), **options)
    ChatTemplate(Tokenizer(checkpoint.path))
    return checkpoint


def refusal(path, **options):
    with pytest.raises(SetupError) as raised:
        load(path, **options)
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 1000
    return str(raised.value)


def test_a_byte_level_tokenizer_and_its_template(tmp_path):
    folder = write_tiny("llama", tmp_path, hidden_size=8)
    ours, theirs = Tokenizer(write_gguf(folder, tmp_path / "model.gguf")), Tokenizer(folder)
    texts = [*PROMPTS.values(), "<|im_start|>1234 \t\n\n naïve 🙂  <|im_end|> "]
    assert (ids := ours.encode(texts, add_special_tokens=True)) == theirs.encode(texts, add_special_tokens=True)
    assert [ours.decode(each) for each in ids] == texts
    assert (ours.special_token_ids, ours.eos_token_ids) == (theirs.special_token_ids, theirs.eos_token_ids)
    assert ChatTemplate(ours).source == ChatTemplate(theirs).source
    assert open_checkpoint(str(ours.files.path)).stop_token_ids == {0, 2}  # the first by its spelling alone


def test_a_sentencepiece_tokenizer(small, write):
    ours, theirs, texts = Tokenizer(write()), Tokenizer(small), ["The cat, née 7", "cat\ncat"]
    assert (ids := ours.encode(texts, add_special_tokens=True)) == theirs.encode(texts, add_special_tokens=True)
    assert [ours.decode(each, skip_special_tokens=True) for each in ids] == texts


def test_an_end_token_is_special_whatever_its_type(write):
    tokenizer = Tokenizer(write(change=lambda metadata, _: metadata["tokenizer.ggml.tokens"].__setitem__(-1, "<eos>")))
    assert tokenizer.encode(["<eos>"], add_special_tokens=False) == [[tokenizer.vocab_size - 1]]


def test_a_file_with_a_pooling_type_is_an_embedding_model(write):
    path = write("embedding.gguf", change=lambda metadata, _: metadata.update({"llama.pooling_type": 3}))
    with baton.Engine(path) as embedder, baton.Engine(write()) as generator:
        assert embedder.encode("a b")["embedding"] == pytest.approx(generator.encode("a b")["embedding"], abs=1e-6)
        with pytest.raises(baton.RequestError, match="generates no text"):
            embedder.generate("a b")


def test_sampling_defaults_and_the_end_of_turn(write):
    values = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 9}
    checkpoint = load(write(change=lambda metadata, _: metadata.update(values)))
    assert (checkpoint.generation_defaults, checkpoint.stop_token_ids) == ({"temperature": 0.6, "top_k": 20}, {2, 9})


def test_split_files_from_any_part_and_a_missing_one(write, tmp_path):
    whole, first = write(), write("split.gguf", part_tensors=8)
    [_, second, third] = sorted(tmp_path.glob("split-*"))
    assert load(first).tensors.keys() == load(third).tensors.keys()
    assert_near(baton_logprobs("cpu", second), baton_logprobs("cpu", whole), limit=0)
    assert "is one of 3 parts" in refusal(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    assert f"{second} is not part 2" in refusal(first)
    second.unlink()
    assert f"{second}, part 2 of 3 of the model, is missing" in refusal(first)


def test_a_file_without_the_suffix_and_a_folder_of_files(write, tmp_path):
    (folder := tmp_path / "library").mkdir()
    for name in ("a-Q8_0.gguf", "a-Q4_K_M.gguf", "mmproj-F16.gguf", "sha256-0123"):
        write(f"library/{name}")
    assert [load(f"{folder}{end}").path.name for end in ("", ":q8_0", "/sha256-0123")] == [
        *("a-Q4_K_M.gguf", "a-Q8_0.gguf", "sha256-0123")
    ]
    assert "has no file for F16" in refusal(f"{folder}:F16")
    assert "is in the gguf format" in refusal(folder, load_format="safetensors")


@pytest.mark.slow
def test_the_hub_sends_only_the_chosen_file(write, tmp_path):
    content, parts = write().read_bytes(), write("m-Q6_K.gguf", part_tensors=8).parent.glob("m-Q6_K-*")
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "config.json"]
    names += ["m-Q4_K_M-00001-of-00001.gguf"]
    files = dict.fromkeys(names, content) | {f"Q6_K/{part.name}": part.read_bytes() for part in parts}
    with Hub(files, tmp_path) as hub:

        def chosen(tag, **settings):
            return hub.open(f"owner/tiny{tag}", show="checkpoint.path.name", **settings)

        assert [chosen(tag) for tag in ("", ":F16", ":q6_k")] == [names[0], names[3], "m-Q6_K-00001-of-00003.gguf"]
        assert len(list(tmp_path.glob("hub/*/snapshots/**/*.*"))) == 5
        assert chosen(":F16", HF_HUB_OFFLINE="1") == names[3]
        assert "has no file for Q4_K. Give one of these as owner/tiny:NAME: Q6_K/" in chosen(":Q4_K")


def set_key(key, value):
    return lambda metadata, tensors: metadata.update({key: value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_key("general.architecture", "rwkv7"), "general.architecture 'rwkv7', which Baton does not support"),
        (lambda _, tensors: tensors.update({"v.norm.weight": tensors["output_norm.weight"]}), "has an image encoder"),
        (lambda metadata, _: metadata["tokenizer.ggml.tokens"].__setitem__(-1, "x" * 10**6), "far shorter pieces"),
        (set_key("llama.rope.freq_base", 1e-44), "rope_theta is 1e-44 but must be at least"),
        (set_key("general.type", "adapter"), "general.type 'adapter'"),
        (set_key("tokenizer.ggml.model", "t5"), "tokenizer.ggml.model 't5'"),
        (set_key("tokenizer.ggml.model", "gpt2"), "tokenizer.ggml.pre ''"),
        (set_key("llama.rope.scaling.type", "longrope"), "llama.rope.scaling.type 'longrope'"),
        (set_key("llama.block_count", 2**31 - 1), "llama.block_count is 2147483647 but must be at most"),
        (set_key("llama.attention.key_length", 2**30), "llama.attention.key_length is 1073741824"),
        (set_key("llama.embedding_length", 96), "token_embd.weight has the shape"),
        (set_key("tokenizer.ggml.scores", [0.0]), "tokenizer.ggml.scores is [0.0] but must be a list of"),
        (lambda _, tensors: tensors.pop("blk.1.attn_v.weight"), "lacks the tensor blk.1.attn_v.weight"),
        (lambda _, tensors: tensors.update({"output.bias": tensors["output_norm.weight"]}), "the tensor 'output.bias'"),
        (lambda _, tensors: tensors.update({"output.bias": ("I32", np.zeros(4, np.int32))}), "has the type 26"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name(write, change, message):
    assert message in refusal(write(change=change))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "is not a GGUF file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "starts with b'version https://git-lfs"),
        (lambda content: content[:500], "cut short: its header runs past byte 500"),
        (lambda content: content[:-100], "cut short: 'token_embd.weight' ends at byte"),
        (lambda content: b"GGUF\0\0\0\3" + content[8:], "for a big-endian machine"),
        (lambda content: b"GGUF\1\0\0\0" + content[8:], "of version 1"),
        (lambda content: content[:8] + struct.pack("<Q", 2**60) + content[16:], f"claims {2**60} tensors"),
        (lambda content: content[:24] + struct.pack("<Q", 2**40) + content[32:], f"claims {2**40} bytes in a name"),
        (lambda content: b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**33), "items in an array"),
    ],
)
def test_a_damaged_file_is_refused_in_little_memory(write, damage, message):
    (path := write()).write_bytes(damage(path.read_bytes()))
    tracemalloc.start()
    try:
        assert message in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_quantized_file_is_not_rounded_again(write):
    with pytest.raises(SetupError, match=r"is stored as Q[48]_0.*Leave out --quantization"):
        baton_logprobs("cpu", write(), quantization="int4")


def test_a_damaged_header_loads_or_is_refused(tmp_path):
    loaded, refused = fuzz(tmp_path, random.Random(0), rounds=400)
    assert loaded and refused
