"""A model's weights on the device, fused as its ops use them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.torch import int8
from baton.backends.torch.packed import Matrix, PackedMatrix
from baton.ops.formats import Format, common_format
from baton.ops.protocol import Expert, Model, Projection, Weight
from baton.ops.trace import OpCall, calls_of, weights_in
from baton.ops.weights import WeightReader


class ExpertStack(NamedTuple):
    up: Matrix  # [expert][any gate's outputs, and then up's][input]
    down: Matrix  # [expert][output][input]
    up_bias: Tensor | None  # [expert][output], as is the next
    down_bias: Tensor | None


class DeviceWeights:
    """Matrices and their biases have the runner's dtype, unless they are packed. All else stays float32.

    So do projections that keep their precision, such as MoE routers, whose logits would tie in bfloat16.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        dtype: torch.dtype,
        is_int8: bool,
        formats: Mapping[Weight, Format | None],
    ) -> None:
        """Matrices that have a format stay packed in it. `is_int8` is the reference of the cpu backend's int8."""
        self.dtype = dtype
        self._device = device
        self._is_int8 = is_int8
        self.formats = formats
        self._is_loaded = False
        self._vectors: dict[Weight, Tensor] = {}
        self._matrices: dict[tuple[Weight, ...], list[Matrix]] = {}
        self._biases: dict[tuple[Projection, ...], Tensor] = {}
        self._stacks: dict[Expert, ExpertStack] = {}
        self._constants: dict[tuple[float, ...], Tensor] = {}
        self._places: list[tuple[Weight, Matrix]] = []
        for call in calls_of(model):
            self._allocate(call)

    def load(self, reader: WeightReader) -> None:
        """Loads in place, since a GPU has no room for two copies. A reload validates every tensor before it writes."""
        if self._is_loaded:
            for weight, place in self._places:
                (reader.note if isinstance(place, PackedMatrix) else reader.read)(weight)
        self._is_loaded = True
        for weight, place in self._places:
            if isinstance(place, PackedMatrix):
                place.fill(reader.read_quantized(weight))
                if place.input_order is not None:
                    place.input_order.copy_(_as_tensor(reader.input_order(weight)))
            else:
                values = _as_tensor(reader.read(weight))
                place.copy_(int8.round_weights(values.float()) if self.is_rounded(weight) else values)

    def is_rounded(self, weight: Weight) -> bool:
        return self._is_int8 and len(weight.shape) == 2 and not weight.keeps_precision

    def vector(self, weight: Weight) -> Tensor:
        """A float32 weight: a vector, or a convolution's taps."""
        return self._vectors[weight]

    def matrices(self, *parts: Weight) -> list[Matrix]:
        """The parts' rows, fused into one matrix for each run of parts that have the same format."""
        return self._matrices[parts]

    def bias(self, *projections: Projection) -> Tensor | None:
        return self._biases.get(projections)

    def experts(self, experts: Sequence[Expert]) -> ExpertStack:
        return self._stacks[experts[0]]

    def constants(self, values: Sequence[float]) -> Tensor:
        """RoPE's frequencies or axes, in float32. A CUDA graph could not upload them during a step."""
        return self._constants[tuple(values)]

    def _allocate(self, call: OpCall) -> None:
        op, arguments = call
        if projections := call.projections:
            dtype = torch.float32 if projections[0].weight.keeps_precision else self.dtype
            self._add_matrix([projection.weight for projection in projections], dtype)
            if (bias := self._joined_biases([projections], dtype)) is not None:
                self._biases[projections] = bias[0]
        elif op in ("embed", "embed_positions", "embed_token_types"):
            self._add_matrix(list(weights_in(arguments)), self.dtype)
        elif op == "head_linear":
            [weight] = weights_in(arguments)
            self._matrices[weight,] = [self._joined([[weight]], self.dtype, None)[0]]
        elif op == "experts":
            self._add_stack(arguments[2])
        elif op == "rotary_angles":
            for values in filter(lambda each: isinstance(each, Sequence), arguments):
                self._constants[tuple(values)] = torch.tensor(values, dtype=torch.float32).to(self._device)
        else:
            for weight in set(weights_in(arguments)) - self._vectors.keys():
                self._vectors[weight] = torch.empty(weight.shape, dtype=torch.float32, device=self._device)
                self._places.append((weight, self._vectors[weight]))

    def _add_matrix(self, parts: Sequence[Weight], dtype: torch.dtype) -> None:
        def kind(part: Weight) -> tuple[Format | None, Weight | None]:
            own = self.formats.get(part)
            return own, part if own and own.is_reordered else None  # act-order matrices cannot be fused

        if tuple(parts) not in self._matrices:  # a tied embedding and head are kept once
            runs = groupby(parts, kind)
            self._matrices[tuple(parts)] = [self._joined([list(run)], dtype, own)[0] for (own, _), run in runs]

    def _add_stack(self, experts: Sequence[Expert]) -> None:
        halves: list[list[Sequence[Projection]]] = [
            [each.inputs for each in experts],
            [[each.down] for each in experts],
        ]
        up, down = (self._stacked([[part.weight for part in parts] for parts in half]) for half in halves)
        self._stacks[experts[0]] = ExpertStack(up, down, *(self._joined_biases(half, self.dtype) for half in halves))

    def _stacked(self, matrices: Sequence[Sequence[Weight]]) -> Matrix:
        packing = common_format(self.formats.get(part) for parts in matrices for part in parts)
        return self._joined(matrices, self.dtype, packing)

    def _joined_biases(self, matrices: Sequence[Sequence[Projection]], dtype: torch.dtype) -> Tensor | None:
        """[matrix][the outputs of its parts]."""
        if not any(part.bias for part in matrices[0]):
            return None
        outputs = [part.outputs for part in matrices[0]]
        joined = torch.zeros(len(matrices), sum(outputs), dtype=dtype, device=self._device)
        for parts, biases in zip(matrices, joined, strict=True):
            places = zip(parts, torch.split(biases, outputs), strict=True)
            self._places += [(part.bias, place) for part, place in places if part.bias]
        return joined

    def _joined(self, matrices: Sequence[Sequence[Weight]], dtype: torch.dtype, packing: Format | None) -> Matrix:
        """[matrix][the rows of its parts][input]."""
        rows, first = [part.shape[0] for part in matrices[0]], matrices[0][0]
        inputs = int8.rounded_width(first.shape[1]) if self.is_rounded(first) else first.shape[1]
        shape, device = (len(matrices), sum(rows), inputs), self._device
        joined = (
            PackedMatrix.empty(packing, shape, device) if packing else torch.empty(shape, dtype=dtype, device=device)
        )
        for index, parts in enumerate(matrices):
            ends = zip(parts, accumulate(rows), strict=True)
            self._places += [(part, joined[index][end - part.shape[0] : end]) for part, end in ends]
        return joined


def _as_tensor(values: NDArray[Any]) -> Tensor:
    values = np.array(values, order="C")  # PyTorch takes no read-only memory
    if values.dtype == bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
