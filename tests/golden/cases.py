"""The golden cases: models, precisions and requests whose answers are the same on every machine.

Changing a case changes its answers, so add a new one instead. This module needs no PyTorch, so that it runs under qemu.
"""

import json
import math
import os
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from baton.checkpoint.adapter import LoraAdapter, _Delta, projection_weights
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.sequence import draw
from baton.core.step import LogprobOptions, SampleRow, Sampling, Segment, StepPlan, Tile
from baton.layout.parallel import Parallelism
from baton.models.config import HFConfig
from baton.models.registry import find_architecture
from baton.ops.adapter import LoraFactors
from baton.ops.trace import weights_of
from tests.backends.ranks import open_ranks, run_ranks
from tests.checkpoints import REAL_MODEL
from tests.gguf_files import COMMON_TYPES, noise, write_gguf
from tests.packed_files import write_packed

ANSWERS = Path(__file__).with_name("answers.json")
SEED = 17
ONE_RANK = Parallelism()

# No width is a whole number of vectors or of int8 blocks.
_DENSE = {
    "vocab_size": 613,
    "hidden_size": 88,
    "intermediate_size": 139,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
}
_EXPERTS = {**_DENSE, "moe_intermediate_size": 43, "num_experts_per_tok": 3, "norm_topk_prob": True}
_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
# These also run in int8.
_MODELS = {
    "llama": {
        **_DENSE,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED},
    },
    "gpt2": {"vocab_size": 613, "n_embd": 88, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gemma3_text": {**_DENSE, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 37},
    "deepseek_v3": {
        **_EXPERTS,
        "kv_lora_rank": 40,
        "q_lora_rank": 28,
        "qk_nope_head_dim": 20,
        "qk_rope_head_dim": 8,
        "v_head_dim": 18,
        "n_routed_experts": 24,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 0,
        "rope_scaling": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **_STRETCHED},
    },
    "qwen3_next": {
        **_EXPERTS,
        "full_attention_interval": 2,
        "num_experts": 20,
        "shared_expert_intermediate_size": 51,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 22,
        "linear_conv_kernel_dim": 4,
    },
    "idefics3": {
        "text_config": {**_DENSE, "model_type": "llama"},
        "vision_config": {
            "hidden_size": 44,
            "intermediate_size": 70,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 4,
        },
        "image_token_id": 5,
    },
}
_MORE_MODELS = {
    "gemma4_text": {
        **_EXPERTS,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "sliding_window": 37,
        "global_head_dim": 40,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 613,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "final_logit_softcapping": 5.0,
    },
    "gpt_oss": {**_EXPERTS, "intermediate_size": 43, "num_experts": 8, "sliding_window": 37, "swiglu_limit": 2.0},
    "nemotron_h": {
        **_EXPERTS,
        "hybrid_override_pattern": "M-*EM",
        "mamba_num_heads": 4,
        "mamba_head_dim": 22,
        "n_groups": 2,
        "ssm_state_size": 20,
        "moe_shared_expert_intermediate_size": 51,
        "moe_latent_size": 38,
    },
    "granitemoehybrid": {
        **_DENSE,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 8,
        "mamba_d_state": 20,
        "num_experts": 0,
        "shared_intermediate_size": 139,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.5,
    },
    "lfm2": {**_DENSE, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_vl": {
        "text_config": {**_DENSE, "head_dim": 24, "rope_scaling": {"mrope_section": [6, 3, 3]}},
        "vision_config": {
            "depth": 2,
            "hidden_size": 40,
            "intermediate_size": 70,
            "num_heads": 2,
            "patch_size": 4,
            "out_hidden_size": _DENSE["hidden_size"],
            "num_position_embeddings": 9,
            "deepstack_visual_indexes": [0],
        },
        "image_token_id": 5,
    },
    "ministral3": {**_DENSE, "rope_scaling": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1, **_STRETCHED}},
}
# For formats whose rows are whole blocks or words. A file must also state what a config may leave out.
_RESIZED = {
    "awq": {"intermediate_size": 136},
    "gguf": {
        "hidden_size": 256,
        "intermediate_size": 160,
        "moe_intermediate_size": 96,
        "head_dim": 40,
        "rms_norm_eps": 1e-6,
        "rope_scaling": None,
        "partial_rotary_factor": 1,
        "rope_parameters": {"partial_rotary_factor": 1},
    },
}
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "sampled": Sampling(temperature=0.9),
    "truncated": Sampling(1.2, top_k=300, top_p=0.9, min_p=0.001, repetition_penalty=1.3, presence_penalty=0.5),
}


class Case(NamedTuple):
    model: str
    quantization: str | None = None
    kv_dtype: str = "float16"
    recurrent_dtype: str = "float32"
    has_adapter: bool = False
    stored_as: str | None = None

    @property
    def is_real(self):
        return self.model == REAL_MODEL

    @property
    def new_tokens(self):
        return 3 if self.is_real else 8

    @property
    def prompts(self):
        """By the name of a sampling. The longest tiny one passes a block of keys. Real ones are short for qemu."""
        if self.is_real:
            sentence = [504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 5872, 314, 6679, 28, 284, 260]
            return {"greedy": sentence, "truncated": [6403, 1980]}
        lengths = dict(zip(SAMPLINGS, (141, 45, 19), strict=True))
        return {name: (noise(name, length).view(np.uint8) * np.int32(2)).tolist() for name, length in lengths.items()}


CASES = {
    **{model: Case(model) for model in _MODELS},
    **{f"{model}-int8": Case(model, "int8") for model in _MODELS},
    "llama-kv32": Case("llama", kv_dtype="float32"),
    "llama-lora": Case("llama", has_adapter=True),
    "llama-lora-int8": Case("llama", "int8", has_adapter=True),
    "qwen3_next-state-bfloat16": Case("qwen3_next", recurrent_dtype="bfloat16"),
    "qwen3_next-state-float16": Case("qwen3_next", recurrent_dtype="float16"),
    **{f"{model}-kv8": Case(model, kv_dtype="int8") for model in ("llama", "gemma3_text", "deepseek_v3")},
    "llama-int4": Case("llama", "int4"),
    "qwen3_next-int4": Case("qwen3_next", "int4"),
    "llama-gguf-lora-kv8": Case("llama", kv_dtype="int8", has_adapter=True, stored_as="gguf"),
    "qwen3_next-gguf": Case("qwen3_next", stored_as="gguf"),
    "llama-awq": Case("llama", stored_as="awq"),
    "deepseek_v3-gptq": Case("deepseek_v3", stored_as="gptq"),
    **{model: Case(model) for model in _MORE_MODELS},
    "nemotron_h-int8-state-float16": Case("nemotron_h", "int8", recurrent_dtype="float16"),
    "gpt_oss-int4-kv8": Case("gpt_oss", "int4", kv_dtype="int8"),
    "smollm2": Case(REAL_MODEL),
    "smollm2-int8": Case(REAL_MODEL, "int8"),
}


def write_case(case, folder):
    """Returns the model's path."""
    (plain := folder / "plain").mkdir()
    write_model(case.model, plain, _RESIZED.get(case.stored_as, {}))
    if case.stored_as == "gguf":
        return write_gguf(plain, folder / "model.gguf", [*COMMON_TYPES, "Q2_K", "IQ2_S", "NVFP4", "F16"])
    if case.stored_as:
        return write_packed(plain, folder / "packed", case.stored_as, desc_act=case.stored_as == "gptq")
    return plain


def write_model(model_type, folder, changes):
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, **(_MODELS | _MORE_MODELS)[model_type], **changes})
    )
    (folder / "preprocessor_config.json").write_text('{"max_image_size": {"longest_edge": 32}}')
    config = HFConfig.read(folder / "config.json")

    def values(name, shape):
        if len(shape) > 1:
            return noise(name, *shape) / (50 * math.sqrt(math.prod(shape[1:])))
        return noise(name, *shape) / 400 + (
            -3 if name.endswith("A_log") else name.endswith(("weight", "scale", "scalar"))
        )

    dtype = np.float16 if model_type == "gpt2" else bfloat16
    weights = weights_of(find_architecture(config).build(config))
    tensors = {each.name: values(each.name, each.stored_shape).astype(np.float32).astype(dtype) for each in weights}
    save_file(tensors, folder / "model.safetensors")


def adapter_for(model):
    """Not from files, since reading an adapter's config starts a subprocess, which qemu cannot."""
    rank, changes = 5, {}
    for weight in projection_weights(model):
        if ".layers." in weight.name:
            (outputs, inputs), module = weight.shape, f"base_model.model.{weight.name.removesuffix('.weight')}"
            down, up = (noise(module + "A", rank, inputs) / 900, noise(module + "B", outputs, rank) / 900)
            factors = LoraFactors(down.astype(np.float32), up.astype(np.float32) * np.float32(1.4))
            changes[weight.name] = _Delta(factors, is_transposed=False)
    return LoraAdapter(changes, b"")


def compute(case, folder, sizes=ONE_RANK):
    """Each request's tokens and their log probabilities. `folder` is empty, and takes the case's files."""
    path = os.environ.get("GOLDEN_MODEL_PATH", REAL_MODEL) if case.is_real else write_case(case, folder)
    checkpoint = open_checkpoint(str(path))
    options = {name: getattr(case, name) for name in ("quantization", "kv_dtype", "recurrent_dtype")}
    with open_ranks("shm", checkpoint, sizes, threads=2 if case.is_real else 1, **options) as runners:
        if case.has_adapter:
            for runner in runners.values():
                runner.add_adapter(1, adapter_for(checkpoint.model))
        return _generate(case, runners, sizes.data)


def _generate(case, runners, replicas):
    """The requests share each step, as far as they share a replica."""
    prompts = case.prompts
    answers = {name: {"tokens": [], "logprobs": []} for name in prompts}

    def plan(names):
        segments, sample_rows = [], []
        for number, name in enumerate(names):
            tokens = prompts[name] + answers[name]["tokens"]
            start, pages = len(tokens) - 1 if answers[name]["tokens"] else 0, range(10 * number, 10 * number + 10)
            has_image = case.model in ("idefics3", "qwen3_vl") and start == 0
            tiles = (Tile(1, 16, noise(name, 32, 32, 3).tobytes(), columns=4),) if has_image else ()
            segments.append(Segment(start, tokens[start:], pages, b"", pages, int(case.has_adapter), tiles))
            row, point = sum(len(each.tokens) for each in segments) - 1, draw(SEED, 0, len(tokens))
            history, prompt_length = array("i", tokens), len(prompts[name])
            sample_rows.append(
                SampleRow(row, SAMPLINGS[name], point, history, prompt_length, logprobs=LogprobOptions())
            )
        return StepPlan(tuple(segments), tuple(sample_rows))

    names_by_replica = [list(prompts)[replica::replicas] for replica in range(replicas)]
    for _ in range(case.new_tokens):
        results = run_ranks(runners, *([plan(names)] for names in names_by_replica))
        for names, [result] in zip(names_by_replica, results, strict=True):
            assert not result.non_finite_rows
            for name, token, logprobs in zip(names, result.tokens, result.logprobs, strict=True):
                answers[name]["tokens"].append(token)
                answers[name]["logprobs"].append(logprobs.chosen)
    return answers


def golden(name):
    return json.loads(ANSWERS.read_text())["answers"][name]
