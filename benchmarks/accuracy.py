"""What quantization costs on real text: `python -m benchmarks.accuracy MODEL FILE.gguf`.

The file must be a quantization of the model. llama.cpp runs through the package llama-cpp-python.
"""

import heapq
import inspect
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
from llama_cpp import Llama
from transformers import AutoModelForCausalLM

from baton.backends.cpu.packing import packed_bytes
from baton.backends.cpu.quantization import quantizing
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan
from baton.ops.trace import weights_of
from baton.runtime.machine import usable_cores
from baton.text.tokenizer import Tokenizer
from tests.backends.driving import open_runner, read_logprobs, run
from tests.models.prompts import PROMPTS

TEXT_TOKENS = 256
# A story, a licence, and a manual and source code from Python's standard library.
TEXTS = [PROMPTS["story"], PROMPTS["licence"], heapq.__about__, inspect.getsource(textwrap.dedent)]


def of_next_tokens(logits, tokens):
    return torch.as_tensor(logits)[:-1].log_softmax(1)[range(len(tokens) - 1), tokens[1:]].numpy()


def by_transformers(texts, folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    with torch.no_grad():
        return np.concatenate([of_next_tokens(model(torch.tensor([each])).logits[0], each) for each in texts])


def by_llama_cpp(texts, path):
    threads = dict.fromkeys(["n_threads", "n_threads_batch"], usable_cores())
    model, found = Llama(str(path), n_ctx=TEXT_TOKENS, logits_all=True, flash_attn=True, verbose=False, **threads), []
    for tokens in texts:
        model.reset()
        model.eval(tokens)
        found.append(of_next_tokens(model.scores[: len(tokens)], tokens))
    return np.concatenate(found)


def by_baton(texts, checkpoint, **options):
    def plan(tokens):
        rows = [row for index, token in enumerate(tokens[1:]) for row in read_logprobs([index], [token])]
        return StepPlan((Segment(0, tokens, range(TEXT_TOKENS // 16)),), tuple(rows))

    with open_runner("cpu", checkpoint, threads=usable_cores(), **options) as runner:
        return np.array([row.requested[0] for result in run(runner, *map(plan, texts)) for row in result.logprobs])


def main(model_path, gguf_path):
    original, path = open_checkpoint(model_path), Path(gguf_path)
    encoded = Tokenizer(original.path).encode(TEXTS, add_special_tokens=True)
    texts = [tokens[:TEXT_TOKENS] for tokens in encoded]
    exact, dequantized = by_transformers(texts, original.path), by_transformers(texts, path.parent, gguf_file=path.name)
    rounding = quantizing(original.reader(), "int4")
    int4_bytes = sum(packed_bytes(rounding, weight) for weight in weights_of(original.model))
    print(f"{len(exact)} tokens. The file has {path.stat().st_size} bytes, and int4 takes {int4_bytes}.")

    def report(name, found):
        errors = (np.abs(found - reference).mean() for reference in (exact, dequantized))
        print("{}: mean error {:.4f} against the model, {:.4f} against the dequantized file".format(name, *errors))

    report("the dequantized file", dequantized)
    report("llama.cpp on the file", by_llama_cpp(texts, path))
    report("Baton on the file", by_baton(texts, open_checkpoint(gguf_path)))
    report("Baton, --quantization int4", by_baton(texts, original, quantization="int4"))
    report("Baton at 16 bits", by_baton(texts, original))
    report("Baton, --kv-cache-dtype int8", by_baton(texts, original, kv_dtype="int8"))


if __name__ == "__main__":
    main(*sys.argv[1:])
