"""Embeds 1,000 passages of mixed length with Baton and with sentence-transformers, which take turns.

pip install sentence-transformers
python -m benchmarks.embeddings
"""

import argparse
import random
import time
from pydoc_data.topics import topics
from statistics import median

import numpy as np
from sentence_transformers import SentenceTransformer

import baton

PASSAGES, ROUNDS = 1000, 3


def passages():
    """Runs of 5 to 120 words from Python's own reference manual."""
    words, rng = " ".join(topics.values()).split(), random.Random(0)
    starts = rng.sample(range(len(words) - 120), PASSAGES)
    return [" ".join(words[start : start + rng.randint(5, 120)]) for start in starts]


def timed(work):
    started_s = time.perf_counter()
    return work(), time.perf_counter() - started_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    model, texts, rounds = parser.parse_args().model, passages(), []
    peer = SentenceTransformer(model, device="cpu")
    with baton.Engine(model) as engine:
        for _ in range(ROUNDS):
            ours, own_s = timed(lambda: engine.encode(texts, truncate_prompt_tokens=-1, progress=False))
            theirs, peer_s = timed(lambda: peer.encode(texts))
            rounds.append((own_s, peer_s, peer_s / own_s))
    tokens = sum(each["meta_info"]["prompt_tokens"] for each in ours)
    cosines = (np.array([each["embedding"] for each in ours]) * theirs).sum(axis=1)
    own_s, peer_s, ratio = map(median, zip(*rounds, strict=True))
    print(f"{tokens} tokens: Baton {own_s:.1f} s, sentence-transformers {peer_s:.1f} s, {ratio:.2f}x")
    print(f"least cosine {cosines.min():.6f}")


if __name__ == "__main__":
    main()
