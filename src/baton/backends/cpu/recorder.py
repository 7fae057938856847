"""Ops that compute nothing, and note which native ops would."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from baton.backends.cpu import _native
from baton.backends.cpu.activations import Buffer, View
from baton.backends.cpu.packing import Bias, Matrix
from baton.backends.cpu.places import LayerPlace
from baton.backends.ops import Projection, Weight
from baton.layout import PageLayout


class Call(NamedTuple):
    """A method of the native `Machine`. Views, matrices and weights among its arguments have no place yet."""

    op: str
    arguments: tuple[object, ...]


@dataclass
class Recorder:
    layout: PageLayout
    calls: list[Call]
    is_int8: bool

    def embed(self, table: Weight) -> View:
        return self._record("embed", Matrix((table,)), width=table.shape[1])

    def rms_norm(self, x: View, scale: Weight, epsilon: float) -> View:
        return self._record("rms_norm", x, scale, epsilon, width=x.width, per_readout=x.per_readout)

    def linear(self, x: View, *projections: Projection, add: View | None = None) -> View:
        return self._product(x, projections, gated=False, add=add)

    def gated_linear(self, x: View, gate: Projection, up: Projection) -> View:
        return self._product(x, (gate, up), gated=True, add=None)

    def split(self, x: View, widths: Sequence[int]) -> list[View]:
        starts = accumulate(widths, initial=x.first_column)
        return [View(x.buffer, start, width) for start, width in zip(starts, widths, strict=False)]

    def rotary_angles(self, frequencies: Sequence[float]) -> View:
        return self._record("rotary_angles", np.array(frequencies, np.float32), width=2 * len(frequencies))

    def rotary(self, x: View, angles: View, head_dim: int) -> View:
        return self._record("rotary", x, angles, width=x.width)

    def attention(self, queries: View, keys: View, values: View, layer: int, scale: float) -> View:
        state = self.layout.layers[layer]
        place = LayerPlace(self.layout.offset_bytes(layer), state.heads, state.head_dim)
        self.calls.append(Call("store_kv", (keys, values, place)))
        return self._record("attend", queries, place, width=queries.width)

    def readout_rows(self, x: View) -> View:
        return self._record("readout_rows", x, width=x.width, per_readout=True)

    def report_hidden_state(self, x: View) -> None:
        self.calls.append(Call("report_hidden_state", (x,)))

    def sample(self, logits: View) -> None:
        self.calls.append(Call("sample", (logits,)))

    def _product(self, x: View, projections: Sequence[Projection], gated: bool, add: View | None) -> View:
        matrix = Matrix(tuple(projection.weight for projection in projections), gated)
        bias = Bias(matrix, tuple(projection.bias for projection in projections))
        if self.is_int8:
            width = -(-x.width // _native.INT8_BLOCK) * _native.INT8_INPUT_BLOCK_FLOATS
            x = self._record("quantize", x, width=width, per_readout=x.per_readout)
        return self._record("linear", x, matrix, bias, gated, add, width=matrix.outputs, per_readout=x.per_readout)

    def _record(self, op: str, *arguments: object, width: int, per_readout: bool = False) -> View:
        output = View(Buffer(width, per_readout), 0, width)
        self.calls.append(Call(op, (*arguments, output)))
        return output
