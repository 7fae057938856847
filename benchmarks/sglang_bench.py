"""SGLang's load generator beside `baton bench`, on the same lengths and arrivals: `python -m benchmarks.sglang_bench`.

It starts a worker, or takes the --url of a Baton server with the same model, whose cache it flushes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from baton.checkpoint.hub import find_folder
from baton.http.client import Client
from tests.servers import BATON, REAL_MODEL, serve

SEED = 1
FIGURES = {  # SGLang's name, and where `baton bench` has the same
    "output_throughput": lambda result: result["output_tokens_per_s"],
    "median_ttft_ms": lambda result: result["first_token_ms"]["p50"],
    "median_itl_ms": lambda result: result["token_gap_ms"]["p50"],
}


def install(folder):
    """The last release whose generator runs without SGLang's engine. Its other imports are in the test extra."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
    if not (folder / "sglang").exists():
        subprocess.run([*pip, "--no-deps", "sglang==0.5.3.post1", "pybase64"], check=True)
    if not (folder / "IPython").exists():
        subprocess.run([*pip, "ipython"], check=True)


def run_sglang(arguments, url, tokenizer_folder, backend, output):
    flags = {
        "backend": backend,
        "base-url": url,
        "model": Client(url).model_name(),
        "tokenizer": tokenizer_folder,
        "dataset-name": "random-ids",
        "random-input-len": arguments.input_len,
        "random-output-len": arguments.output_len,
        "random-range-ratio": 1,
        "num-prompts": arguments.num_prompts,
        "request-rate": arguments.request_rate,
        "seed": SEED,
        "output-file": output,
    }
    command = [sys.executable, "-m", "sglang.bench_serving", "--flush-cache", "--disable-tqdm"]
    environment = os.environ | {"PYTHONPATH": str(arguments.packages), "HF_HUB_OFFLINE": "1"}
    printed_by([*command, *(f"--{name}={value}" for name, value in flags.items())], env=environment)
    return json.loads(output.read_text())


def same_trace(arguments, tokenizer, is_chat):
    """Repeats the generator's random draws. It sends its ids as text, which may become another number of tokens."""
    rng, count = np.random.RandomState(SEED), arguments.num_prompts
    offsets = rng.randint(0, tokenizer.vocab_size, size=count)
    arrivals_s = [0.0, *np.cumsum(rng.exponential(1 / arguments.request_rate, size=count - 1))]
    lines = ["timestamp_s,prompt_tokens,output_tokens"]
    for number, (offset, arrival_s) in enumerate(zip(offsets, arrivals_s, strict=True)):
        text = tokenizer.decode((offset + number + np.arange(arguments.input_len)) % tokenizer.vocab_size)
        if is_chat:
            messages = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        lines.append(f"{arrival_s:.6f},{len(tokenizer.encode(text))},{arguments.output_len}")
    return "\n".join(lines)


def run_baton(url, trace, path):
    path.write_text(trace)
    return json.loads(printed_by([*BATON, "bench", "--url", url, "--trace", path, "--json"]))["results"][0]


def printed_by(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url")
    parser.add_argument("--model-path", default=REAL_MODEL)
    parser.add_argument("--packages", type=Path, help="a folder to keep SGLang in (default: a temporary one)")
    parser.add_argument("--num-prompts", type=int, default=15, help="odd, so that both tools mean one by the median")
    parser.add_argument("--request-rate", type=float, default=2)
    parser.add_argument("--input-len", type=int, default=192)
    parser.add_argument("--output-len", type=int, default=32)
    arguments = parser.parse_args()
    tokenizer_folder = find_folder(arguments.model_path)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        arguments.packages = arguments.packages or scratch / "packages"
        install(arguments.packages)
        url = arguments.url or stack.enter_context(serve(arguments.model_path, "--speculative-algorithm=NONE")).url
        print(f"{'backend':17}{'figure':20}{'SGLang':>10}{'baton bench':>13}{'ratio':>8}")
        for is_chat, backends in ((False, ("sglang", "sglang-oai")), (True, ("sglang-oai-chat",))):
            ours = run_baton(url, same_trace(arguments, tokenizer, is_chat), scratch / "trace.csv")
            for backend in backends:
                theirs = run_sglang(arguments, url, tokenizer_folder, backend, scratch / f"{backend}.jsonl")
                if not theirs["completed"] == ours["completed"] == arguments.num_prompts:
                    sys.exit(f"{backend} completed {theirs['completed']} requests, and baton bench {ours['completed']}")
                for name, figure in FIGURES.items():
                    one, other = theirs[name], figure(ours)
                    print(f"{backend:17}{name:20}{one:10.1f}{other:13.1f}{one / other:8.2f}", flush=True)


if __name__ == "__main__":
    main()
