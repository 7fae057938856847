"""The throughput of a batch over four adapters, as a share of the same batch without them.

python -m benchmarks.adapters [MODEL]
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import baton
from baton.checkpoint.hub import find_folder
from tests.adapters import write_adapter
from tests.checkpoints import REAL_MODEL

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 16, 128, 128
ADAPTERS, RANK = 4, 16


def tokens_per_s(engine: baton.Engine, adapters: list[str] | None, rng: random.Random) -> float:
    prompts = [[rng.randrange(1000, 30000) for _ in range(PROMPT_TOKENS)] for _ in range(REQUESTS)]
    params = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    started_s = time.perf_counter()
    answers = engine.generate(input_ids=prompts, sampling_params=params, lora_path=adapters, progress=False)
    return sum(answer["meta_info"]["completion_tokens"] for answer in answers) / (time.perf_counter() - started_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=REAL_MODEL)
    parser.add_argument("--backend", choices=["cpu", "torch"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, rng = parser.parse_args(), random.Random(0)
    model = find_folder(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(write_adapter(model, Path(folder) / str(seed), rank=RANK, seed=seed)) for seed in range(ADAPTERS)]
        mixed = [paths[number % ADAPTERS] for number in range(REQUESTS)]
        with baton.Engine(
            model, backend=arguments.backend, lora_paths=paths, max_total_tokens=8192, speculative_algorithm="NONE"
        ) as engine:
            tokens_per_s(engine, mixed, rng)  # so that the pool's pages have been touched
            shares = []
            for _ in range(arguments.rounds):  # in turns, so that both meet the same machine
                base, adapted = tokens_per_s(engine, None, rng), tokens_per_s(engine, mixed, rng)
                shares.append(adapted / base)
                print(f"base {base:.0f} tokens/s, with adapters {adapted:.0f} tokens/s: {shares[-1]:.2f}x", flush=True)
    print(f"median {median(shares):.2f}x")


if __name__ == "__main__":
    main()
