"""How near the MoE, MLA and recurrent families come to the machine's limits.

python -m benchmarks.families FOLDER

It writes random checkpoints of about 1 GB into the folder. Their layers have the published models' widths, and
there are fewer of them, with fewer experts and a small vocabulary.
"""

import argparse
import json
from math import prod
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from ml_dtypes import bfloat16
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import baton
from baton.checkpoint.checkpoint import open_checkpoint
from baton.models.config import HFConfig
from baton.models.registry import find_architecture
from baton.ops.trace import weights_of
from benchmarks.limits import Limits
from benchmarks.roofline import VOCAB_SIZE, WEIGHT_BYTES, generate_s, token_costs

PREFILL_TOKENS = 2048
DECODE_PROMPT_TOKENS, DECODE_TOKENS = 128, 128
ROUNDS = 5

COMMON = {"vocab_size": VOCAB_SIZE, "hidden_size": 2048, "num_hidden_layers": 4, "max_position_embeddings": 4096}
FAMILIES = {
    "qwen3_moe": {  # Qwen3-30B-A3B
        "num_hidden_layers": 3,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "deepseek_v2": {  # DeepSeek-V2-Lite
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "intermediate_size": 10944,
        "num_experts": 12,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    },
    "qwen3_next": {  # Qwen3-Next-80B-A3B
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 28,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "qwen3_5_text": {  # Qwen3.5-4B
        "hidden_size": 2560,
        "intermediate_size": 9216,
    },
    "gemma4_text": {  # Gemma 4 E4B, with a full layer after four windowed ones and no shared KV
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 5,
        "num_key_value_heads": 2,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 30.0,
    },
    "gpt_oss": {"hidden_size": 2880, "num_hidden_layers": 2, "num_experts": 8},  # gpt-oss-20b
    "granitemoehybrid": {  # Granite 4.0 H Micro
        "num_hidden_layers": 6,
        "layer_types": ["mamba"] * 3 + ["attention"] + ["mamba"] * 2,
        "num_key_value_heads": 8,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
        "num_experts": 0,
        "shared_intermediate_size": 8192,
    },
}


def write_checkpoint(folder, values):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    words = WordLevel({f"w{token}": token for token in range(VOCAB_SIZE)}, unk_token="w0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    config = HFConfig.read(folder / "config.json")
    model = find_architecture(config).build(config)
    shapes = {weight.name: weight.stored_shape for weight in weights_of(model)}

    entries, end = {}, 0
    for name, shape in shapes.items():
        first, end = end, end + WEIGHT_BYTES * prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [first, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    # Drawing every value would take a minute, so each tensor is a stretch of the same noise.
    generator = np.random.default_rng(0)
    noise = generator.standard_normal(2 * max(map(prod, shapes.values())), np.float32)
    small, large = (noise * 0.01).astype(bfloat16), noise.astype(bfloat16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            # Large embeddings keep the rows unlike each other, so that they spread over the experts.
            source = large if len(shape) == 1 or name == model.embedding.name else small
            file.write(source[generator.integers(len(noise) // 2) :][: prod(shape)].view(np.uint8))


def measure(folder, limits):
    """A row of the table. The limits drift, so each round measures them again."""
    checkpoint = open_checkpoint(str(folder))
    token_bytes, _ = token_costs(checkpoint.model, DECODE_PROMPT_TOKENS + DECODE_TOKENS // 2)
    _, token_flops = token_costs(checkpoint.model, PREFILL_TOKENS // 2)
    rounds = []
    with baton.Engine(folder, max_total_tokens=4 * PREFILL_TOKENS, speculative_algorithm="NONE") as engine:
        generate_s(engine, PREFILL_TOKENS, 2)
        for _ in range(ROUNDS):
            bytes_per_s = limits.read_bytes_per_s()
            decode = DECODE_TOKENS / generate_s(engine, DECODE_PROMPT_TOKENS, 1 + DECODE_TOKENS)[1]
            flops_per_s = limits.flops_per_s()
            prefill = PREFILL_TOKENS / generate_s(engine, PREFILL_TOKENS, 1)[0]
            shares = decode * token_bytes / bytes_per_s, prefill * token_flops / flops_per_s
            rounds.append((bytes_per_s, decode, flops_per_s, prefill, *shares))
    bytes_per_s, decode, flops_per_s, prefill, decode_share, prefill_share = map(median, zip(*rounds, strict=True))
    return (
        f"{folder.name}, {checkpoint.weight_bytes / 1e9:.2f} GB\n"
        f"  decode  {decode:6.1f} tokens/s x {token_bytes / 1e9:.3f} GB   "
        f" = {decode_share:.0%} of {bytes_per_s / 1e9:.1f} GB/s\n"
        f"  prefill {prefill:6.1f} tokens/s x {token_flops / 1e9:.3f} GFLOP"
        f" = {prefill_share:.0%} of {flops_per_s / 1e9:.0f} GFLOP/s"
    )


def window_memory(folder):
    """What a worker's memory gains over one sequence, with Mistral-7B's heads and a window of 1,024."""
    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 256}
    values = {"model_type": "mistral", **COMMON, **shape, "hidden_size": 256, "max_position_embeddings": 32_768}
    for window in (1024, None):
        write_checkpoint(folder, values | {"sliding_window": window})
        gains = []
        for tokens in (1024, 4096, 8192, 16_384):
            with baton.Engine(folder, max_total_tokens=32_768) as engine:
                generate_s(engine, 16, 2)
                before_bytes = psutil.Process().memory_info().rss
                generate_s(engine, tokens - 512, 512)
                gains.append(f"{tokens}: {(psutil.Process().memory_info().rss - before_bytes) / 1e6:.0f} MB")
        print(f"window {window}, by tokens:", *gains, sep="  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--family", choices=FAMILIES, action="append", help="default: all")
    parser.add_argument("--experts", type=int, help="in each layer; more make a larger checkpoint")
    arguments = parser.parse_args()
    limits = Limits()
    for family in arguments.family or FAMILIES:
        values = {"model_type": family, **COMMON, **FAMILIES[family]}
        if arguments.experts and values.get("num_experts"):
            values["num_experts"] = arguments.experts
        write_checkpoint(arguments.folder / family, values)
        print(measure(arguments.folder / family, limits), flush=True)
    if not arguments.family:
        window_memory(arguments.folder / "window")


if __name__ == "__main__":
    main()
