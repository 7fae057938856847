"""Packs a LoRA adapter's factors for the GEMMs that it changes. csrc/adapter.h reads this format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.backends.cpu.offsets import FactorsPlace, MatrixPlace
from baton.backends.cpu.packing import Matrix, native_format
from baton.memory.allocation import Memory, reserve
from baton.ops.adapter import AdapterWeights, LoraFactors
from baton.ops.formats import FLOAT16
from baton.ops.protocol import Weight
from baton.ops.weights import LARGEST_FLOAT16

Halves = NDArray[np.float16]


class PackedAdapter(NamedTuple):
    memory: Memory
    places: list[FactorsPlace]


def pack_adapter(adapter: AdapterWeights, products: Sequence[Matrix], lanes: int) -> PackedAdapter:
    """All factors in one piece of memory, in order of use."""
    pieces: list[Halves] = []
    places, size_bytes = [], 0
    for product, matrix in enumerate(products):
        by_part = {index: found for index, part in enumerate(matrix.parts) if (found := _factors(adapter, part))}
        if not by_part:
            continue
        down = _pack_down(list(by_part.values()), lanes)
        up, panels = _pack_up(matrix, by_part, lanes)
        down_place = MatrixPlace(size_bytes, len(down), matrix.depth, native_format(FLOAT16))
        places.append(FactorsPlace(product, down_place, size_bytes + down.nbytes, panels))
        pieces += [down.ravel(), up.ravel()]
        size_bytes += down.nbytes + up.nbytes
    memory = reserve(size_bytes, "an adapter")
    if pieces:
        np.concatenate(pieces, out=memory.view(np.float16))
    return PackedAdapter(memory, places)


def _factors(adapter: AdapterWeights, weight: Weight) -> LoraFactors | None:
    if (factors := adapter.factors(weight)) is None:
        return None
    (outputs, inputs), rank = weight.shape, len(factors.down)
    if rank == 0 or factors.down.shape != (rank, inputs) or factors.up.shape != (outputs, rank):
        shapes = f"{factors.down.shape} and {factors.up.shape}"
        raise ValueError(f"the adapter's factors for {weight.name} are {shapes}, which do not fit {weight.shape}")
    if not all(np.abs(factor).max() <= LARGEST_FLOAT16 for factor in factors):
        raise ValueError(f"the adapter's factors for {weight.name} must be finite, and at most {LARGEST_FLOAT16}")
    return factors


def _pack_down(parts: Sequence[LoraFactors], lanes: int) -> Halves:
    """[panel][depth][column], with a column for each rank of each part in turn."""
    down = np.concatenate([part.down for part in parts]).astype(np.float16)
    down = np.pad(down, ((0, -len(down) % (2 * lanes)), (0, 0)))
    return down.reshape(-1, 2 * lanes, down.shape[1]).transpose(0, 2, 1)


def _pack_up(matrix: Matrix, by_part: dict[int, LoraFactors], lanes: int) -> tuple[Halves, NDArray[np.int32]]:
    """The panels' rows end to end, and each panel's depth and two starts.

    Joined parts make a block-diagonal matrix. A vector of its columns keeps only the ranks of the parts that it has.
    """
    ranks, panels = sum(len(factors.down) for factors in by_part.values()), matrix.panels(lanes)
    dense = np.zeros((ranks, panels * 2 * lanes), np.float16)
    starts, ends = np.full(panels * 2, ranks), np.zeros(panels * 2, np.int64)
    first = 0
    for index, factors in by_part.items():
        columns, end = matrix.columns(index, lanes), first + len(factors.down)
        dense[first:end, columns] = factors.up.T
        vectors = columns // lanes
        starts[vectors], ends[vectors] = np.minimum(starts[vectors], first), end
        first = end
    depths = (ends - starts).reshape(panels, 2).max(axis=1).clip(min=0)
    panel_starts = np.minimum(starts.reshape(panels, 2), ranks - depths[:, None])

    panel_of_row = np.repeat(np.arange(panels), depths)
    place_in_panel = np.arange(len(panel_of_row)) - (np.cumsum(depths) - depths)[panel_of_row]
    rank_of_row = panel_starts[panel_of_row] + place_in_panel[:, None]
    rows = dense.reshape(ranks, panels, 2, lanes)[rank_of_row, panel_of_row[:, None], [0, 1]]
    return rows, np.column_stack([depths, panel_starts]).astype(np.int32)
