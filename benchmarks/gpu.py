"""How near one GPU's prefill and decode come to the card's limits, beside transformers, and what sampling costs.

python -m benchmarks.gpu [--rehearse]

The model has Llama-3.1-8B's shape and random weights, so it needs no download, and a card of 32 GB or more.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import baton
from baton.checkpoint.checkpoint import open_checkpoint
from benchmarks.roofline import VOCAB_SIZE, generate_s, token_costs, write_dummy_model

DECODE_GOAL, PREFILL_GOAL = 0.70, 0.55
LIMIT_REPEATS = 10
SAMPLINGS = {  # the sampling parameters, and the request's other fields
    "greedy": ({"temperature": 0}, {}),
    "top_k 50": ({"top_k": 50}, {}),
    "top_p 0.9": ({"top_p": 0.9}, {}),
    "5 top logprobs": ({"temperature": 0}, {"return_logprob": True, "top_logprobs_num": 5}),
}
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TINY = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


class Trial(NamedTuple):
    device: str
    dtype: str
    config: dict
    prefill_tokens: int
    decode_prompt_tokens: int
    decode_tokens: int
    rounds: int
    copy_bytes: int
    product_side: int
    streams: int


REAL = Trial("cuda", "bfloat16", LLAMA_8B, 4096, 128, 128, 5, 2**31, 8192, 256)
REHEARSAL = Trial(
    "cpu", "float32", LLAMA_8B | TINY | {"num_attention_heads": 4, "num_key_value_heads": 2}, 32, 8, 4, 1, 2**24, 256, 2
)


def median_s(trial, work):
    """After a run that warms it up."""

    def once():
        started = time.perf_counter()
        work()
        if trial.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return median([once() for _ in range(1 + trial.rounds)][1:])


def limits(trial):
    """The bytes that a copy reads and writes in a second, and the operations of a large dense product."""
    source, target = torch.ones(2, trial.copy_bytes, dtype=torch.uint8, device=trial.device)
    copies_s = median_s(trial, lambda: [target.copy_(source) for _ in range(LIMIT_REPEATS)])
    side = trial.product_side
    left, right, product = torch.randn(3, side, side, dtype=getattr(torch, trial.dtype), device=trial.device)
    products_s = median_s(trial, lambda: [torch.mm(left, right.T, out=product) for _ in range(LIMIT_REPEATS)])
    return LIMIT_REPEATS * 2 * trial.copy_bytes / copies_s, LIMIT_REPEATS * 2 * side**3 / products_s


def sampling_speeds(trial, engine):
    prompts, new_tokens = [[token] for token in range(trial.streams)], trial.decode_tokens // 2
    for name, (sampling, fields) in SAMPLINGS.items():
        sampling = sampling | {"max_new_tokens": new_tokens, "ignore_eos": True}
        work = partial(engine.generate, input_ids=prompts, sampling_params=sampling, progress=False, **fields)
        yield f"{name:16}{trial.streams * new_tokens / median_s(trial._replace(rounds=1), work):10.0f}"


def baton_speeds(trial, folder):
    """Tokens a second of prefill and of decode, as a client of the engine sees them."""
    options = {"device": trial.device, "dtype": trial.dtype, "attention_backend": "triton", "load_format": "dummy"}
    sizes = {"max_total_tokens": 6 * trial.prefill_tokens, "max_running_requests": trial.streams}
    with baton.Engine(folder, **sizes, **options) as engine:
        rounds = [
            (
                trial.prefill_tokens / generate_s(engine, trial.prefill_tokens, 1)[0],
                trial.decode_tokens / generate_s(engine, trial.decode_prompt_tokens, 1 + trial.decode_tokens)[1],
            )
            for _ in range(1 + trial.rounds)
        ]
        print(f"tokens/s of {trial.streams} streams:", *sampling_speeds(trial, engine), sep="\n  ", flush=True)
    return tuple(map(median, zip(*rounds[1:], strict=True)))


def transformers_speeds(trial, folder):
    """With its defaults: `generate`, not compiled."""
    from transformers import AutoConfig, AutoModelForCausalLM  # late, as a rehearsal must import Triton first

    with torch.device(trial.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=getattr(torch, trial.dtype))

    def answer_s(prompt_tokens, new_tokens):
        prompt = torch.randint(VOCAB_SIZE, (1, prompt_tokens), device=trial.device)
        options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "pad_token_id": 0}
        return median_s(trial, lambda: model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options))

    decode_s = answer_s(trial.decode_prompt_tokens, 1 + trial.decode_tokens) - answer_s(trial.decode_prompt_tokens, 1)
    return trial.prefill_tokens / answer_s(trial.prefill_tokens, 1), trial.decode_tokens / decode_s


def report(trial, folder):
    write_dummy_model(folder, trial.config)
    model = open_checkpoint(str(folder), "dummy").model
    token_bytes, _ = token_costs(model, trial.decode_prompt_tokens + trial.decode_tokens // 2)
    _, token_flops = token_costs(model, trial.prefill_tokens // 2)

    bytes_per_s, flops_per_s = limits(trial)
    torch.cuda.empty_cache()  # the engine sizes itself by what is free
    card = torch.cuda.get_device_name() if trial.device == "cuda" else "A rehearsal, whose figures mean nothing"
    print(f"{card}, PyTorch {torch.__version__}, {trial.dtype}")
    print(f"copies at {bytes_per_s / 1e9:.0f} GB/s, dense products at {flops_per_s / 1e12:.1f} TFLOP/s")
    for name, speeds in (("Baton", baton_speeds), ("transformers", transformers_speeds)):
        prefill, decode = speeds(trial, folder)
        if name == "Baton":
            print(f"{'':14}{f'prefill of {trial.prefill_tokens} tokens':>34}{'decode of one stream':>34}")
        print(
            f"{name:14}{prefill:10.0f} tokens/s, {prefill * token_flops / flops_per_s:4.0%} of FLOP/s"
            f"{decode:10.1f} tokens/s, {decode * token_bytes / bytes_per_s:4.0%} of byte/s",
            flush=True,
        )
    print(f"{'goal':14}{PREFILL_GOAL:25.0%}{DECODE_GOAL:35.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="run the same code on the CPU, with a tiny model")
    trial = REHEARSAL if parser.parse_args().rehearse else REAL
    if trial is REAL and not torch.cuda.is_available():
        parser.exit(1, "PyTorch sees no GPU; run this on a machine with one, or pass --rehearse\n")
    with tempfile.TemporaryDirectory() as folder:
        report(trial, Path(folder))


if __name__ == "__main__":
    main()
