"""Adapters made of random factors, without a file."""

import zlib
from dataclasses import dataclass

import numpy as np

from baton.ops.adapter import LoraFactors


@dataclass(frozen=True)
class RandomAdapter:
    """Its values fit float16, so both backends have the same. A rank of a worker gets factors of its own."""

    seed: int
    ranks: dict[str, int]  # by a part of the weight's name

    def factors(self, weight):
        rank = next((rank for part, rank in self.ranks.items() if part in weight.name), None)
        if rank is None:
            return None
        random = np.random.default_rng([self.seed, zlib.crc32(weight.name.encode())])
        outputs, inputs = weight.shape
        drawn = random.normal(0, inputs**-0.5, (rank, inputs)), random.normal(0, 0.3 * rank**-0.5, (outputs, rank))
        return LoraFactors(*(values.astype(np.float16).astype(np.float32) for values in drawn))
