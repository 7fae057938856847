"""Retrieval in two stages: an embedding model finds candidates, and a cross-encoder reranks them.

python examples/retrieve.py "How do plants get their energy?"
"""

import sys

import numpy as np

import baton

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CANDIDATES = 3
PASSAGES = [
    "Leaves use sunlight to turn water and carbon dioxide into sugar.",
    "A lighthouse warns ships of rocks at night.",
    "Oslo has been the capital of Norway since 1814.",
    "Bees tell each other where flowers are by dancing.",
    "The Moon's pull on the oceans causes the tides.",
    "Bread rises because yeast gives off carbon dioxide.",
    "A compiler translates source code into machine instructions.",
    "Vaccines teach the immune system to recognise a germ.",
]


def main(questions):
    with baton.Engine(EMBEDDER) as embedder, baton.Engine(RERANKER) as reranker:
        index = np.array([each["embedding"] for each in embedder.encode(PASSAGES)])
        for question in questions:
            similarities = index @ embedder.encode(question)["embedding"]
            candidates = [PASSAGES[number] for number in np.argsort(-similarities)[:CANDIDATES]]
            [best] = reranker.rerank(question, candidates, top_n=1)["results"]
            print(best["document"]["text"])


if __name__ == "__main__":
    main(sys.argv[1:] or ["How do plants get their energy?"])
