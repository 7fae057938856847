"""The cpu backend's speed from one thread up to all of this host's cores.

python -m benchmarks.scaling

The model has four layers of Llama-3.2-1B's shape and random weights, so it needs no download.
"""

import tempfile
from pathlib import Path
from statistics import median

import baton
from baton.runtime.machine import usable_cores
from benchmarks.roofline import VOCAB_SIZE, generate_s, write_dummy_model

PREFILL_TOKENS, DECODE_TOKENS, ROUNDS = 1024, 32, 3
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
}


def speeds(folder, threads):
    """Tokens a second of prefill, and of one stream's decode."""
    options = {"backend": "cpu", "load_format": "dummy", "speculative_algorithm": "NONE", "max_total_tokens": 8192}
    with baton.Engine(folder, threads=threads, **options) as engine:
        generate_s(engine, 8, 2)
        prefill_s = median(generate_s(engine, PREFILL_TOKENS, 1)[0] for _ in range(ROUNDS))
        decode_s = median(generate_s(engine, 8, 1 + DECODE_TOKENS)[1] for _ in range(ROUNDS))
    return PREFILL_TOKENS / prefill_s, DECODE_TOKENS / decode_s


def main():
    cores, alone = usable_cores(), None
    print("| threads | prefill tokens/s | ratio | decode tokens/s | ratio |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_dummy_model(Path(folder), CONFIG)
        for threads in sorted({cores, *(1 << shift for shift in range(cores.bit_length()))}):
            found = speeds(folder, threads)
            alone = alone or found
            cells = (f"{speed:.1f} | {speed / first:.2f}" for speed, first in zip(found, alone, strict=True))
            print(f"| {threads} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
