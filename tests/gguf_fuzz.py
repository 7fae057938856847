"""Damages the headers of tiny GGUF files, and loads them: `python -m tests.gguf_fuzz SECONDS`."""

import random
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

from baton.checkpoint.checkpoint import open_checkpoint
from baton.checkpoint.gguf.header import read_header
from baton.errors import SetupError
from baton.ops.trace import weights_of
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer
from tests.checkpoints import write_weights
from tests.gguf_files import write_gguf
from tests.sentencepiece_model import VOCABULARY, write_tokenizer

FAMILIES = (
    "llama",
    "gemma3",
    "deepseek_v3",
    "qwen3_next",
    "gpt2",
    "qwen3_5",
    "gemma4",
    "gpt_oss",
    "granitemoehybrid",
    "lfm2",
)
NUMBERS = (0, 1, 2, 3, 6, 8, 9, 12, 31, 64, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 0x7F800000, 0x7FC00000)


def samples(folder):
    """Each file's bytes, and the places in its header that follow a name, where types, counts and values are."""
    for family in FAMILIES:
        model = write_tokenizer(write_weights(family, folder / family, vocab_size=len(VOCABULARY)))
        content = (path := write_gguf(model, folder / "whole.gguf", ["Q4_0", "Q8_0"])).read_bytes()
        header = content[: min(tensor.offset_bytes for tensor in read_header(path).tensors.values())]
        yield (
            content,
            len(header),
            [4, 8, 16, *(name.end() for name in re.finditer(rb"[a-z0-9_]+\.[a-z0-9_.]+", header))],
        )


def damaged(rng, content, header_bytes, places):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = (
            rng.choice(places) + 4 * rng.choice([0, 1, 1, 1, 2, 3, 4, 5, 6])
            if rng.random() < 0.8
            else rng.randrange(header_bytes)
        )
        number = rng.choice(NUMBERS).to_bytes(4, "little")
        written = rng.choice([number, number, number, rng.randbytes(1), b""])
        content[start : start + (len(written) or 1)] = written
    return content[: rng.randrange(len(content))] if rng.random() < 0.03 else content


def fuzz(folder, rng, rounds=sys.maxsize, seconds=float("inf")):
    """How many files loaded, and how many were refused. Any other outcome raises."""
    originals, path, counts = list(samples(folder)), folder / "damaged.gguf", [0, 0]
    deadline = time.monotonic() + seconds
    while sum(counts) < rounds and time.monotonic() < deadline:
        path.write_bytes(damaged(rng, *rng.choice(originals)))
        try:
            checkpoint = open_checkpoint(str(path))
            ChatTemplate(Tokenizer(path))
            reader = checkpoint.reader()
            for weight in weights_of(checkpoint.model):
                assert reader.read(weight).shape == weight.shape
            counts[0] += 1
        except SetupError as error:
            assert "\n" not in str(error) and len(str(error)) < 1000, error
            counts[1] += 1
    return counts


if __name__ == "__main__":
    print("seed", seed := random.randrange(2**32), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        print("loaded and refused:", *fuzz(Path(scratch), random.Random(seed), seconds=float(sys.argv[1])))
    print("peak memory in MiB:", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
