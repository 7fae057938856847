"""Online weight updates: validates the tensors that a trainer pushes, and reads them over the checkpoint's."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from baton.checkpoint import fp8
from baton.checkpoint.checkpoint import Checkpoint
from baton.checkpoint.dummy import DummyReader
from baton.checkpoint.names import OLD_BUFFER, StoredTensor, canonical_name, normalize_names
from baton.checkpoint.tensors import (
    HEADER_LENGTH_BYTES,
    PLAIN_DTYPES,
    MappedReader,
    have_equal_values,
    read_header,
    stored_tensors,
    weights_id,
)
from baton.errors import RequestError, SetupError
from baton.models.decoder import LM_HEAD
from baton.ops.trace import weights_of
from baton.ops.weights import Shape, Weight

_HEADER_BYTES_PER_TENSOR, _SPARE_HEADER_BYTES = 512, 2**20


class TensorIndex:
    """The names and shapes of a model's tensors, against which a weight update is checked."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._shapes = {weight.name: weight.stored_shape for weight in weights_of(checkpoint.model)}
        self._shapes |= {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
        if block := checkpoint.fp8_block:
            matrices = {name: shape for name, shape in self._shapes.items() if len(shape) == 2}
            self._shapes |= {name + fp8.SCALES_SUFFIX: block.grid(shape) for name, shape in matrices.items()}
        self._known = {*self._shapes, LM_HEAD}
        self._unused: set[str] = set()  # such as buffers, which a trainer sends along with the rest
        with suppress(SetupError):  # dummy weights have no files
            self._unused = set(map(self._canonical_name, stored_tensors(checkpoint.folder))) - self._shapes.keys()

    def weight(self, name: str) -> Weight:
        """The unsharded weight with this name, which may be canonical or as stored."""
        [(normalized, _)] = normalize_names([StoredTensor(name, Path(), 0, 0, "", ())])
        if (own := self._canonical_name(normalized)) not in self._shapes:
            raise RequestError(f"the model has no tensor {name[:200]!r}")
        return Weight(own, self._shapes[own])

    def check(self, path: Path) -> dict[str, StoredTensor]:
        """Validates a pushed safetensors file, and returns those of its tensors that the model uses."""
        self._check_header_length(path)
        try:
            given = list(normalize_names(read_header(path)))
        except SetupError as error:
            cause = " ".join(str(error.__cause__).split())[:200]
            raise RequestError(f"the tensors are not a whole safetensors file ({cause}); pickle is refused") from None
        if not given:
            raise RequestError("the update has no tensors")
        tensors: dict[str, StoredTensor] = {}
        for normalized, tensor in given:
            if (name := self._canonical_name(normalized)) not in self._shapes:
                if name in self._unused or OLD_BUFFER.search(name):
                    continue
                raise RequestError(f"the model has no tensor {tensor.name[:200]!r}")
            self._check_one(tensor, self._shapes[name], takes_fp8=name + fp8.SCALES_SUFFIX in self._shapes)
            if (other := tensors.setdefault(name, tensor)) is not tensor and not have_equal_values(other, tensor):
                raise RequestError(f"{other.name} and {tensor.name} differ, but the model has one tensor for both")
        scaled = {name for name, tensor in tensors.items() if tensor.dtype == fp8.DTYPE}
        with_scales = {name.removesuffix(fp8.SCALES_SUFFIX) for name in tensors if name.endswith(fp8.SCALES_SUFFIX)}
        if lone := min(scaled ^ with_scales, default=None):
            raise RequestError(f"send {lone} in fp8 and {lone}{fp8.SCALES_SUFFIX} together")
        return tensors

    def _canonical_name(self, normalized: str) -> str:
        name = canonical_name(normalized, self._known)
        return self._checkpoint.model.head.name if name == LM_HEAD else name  # which may be the embedding

    def _check_header_length(self, path: Path) -> None:
        """Parsing holds the GIL, so a header may be only as long as the model's tensors can need."""
        limit_bytes = _SPARE_HEADER_BYTES + _HEADER_BYTES_PER_TENSOR * (len(self._shapes) + len(self._unused))
        with path.open("rb") as file:
            length_bytes = int.from_bytes(os.pread(file.fileno(), HEADER_LENGTH_BYTES, 0), "little")
        if limit_bytes < length_bytes < path.stat().st_size:
            raise RequestError(f"the safetensors header is over this model's limit of {limit_bytes} bytes")

    def _check_one(self, tensor: StoredTensor, shape: Shape, takes_fp8: bool) -> None:
        if tensor.dtype not in PLAIN_DTYPES and not (takes_fp8 and tensor.dtype == fp8.DTYPE):
            raise RequestError(f"{tensor.name} has the dtype {tensor.dtype}; send bfloat16, float16 or float32")
        if tensor.shape != shape:
            raise RequestError(f"{tensor.name} has the shape {list(tensor.shape)}, and the model's is {list(shape)}")


@dataclass(frozen=True)
class Overlay:
    """A checkpoint, and the tensors that have been pushed over it."""

    checkpoint: Checkpoint
    pushed: Mapping[str, StoredTensor] = field(default_factory=dict)

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return {**self.checkpoint.tensors, **self.pushed}


class OverlayReader:
    def __init__(self, overlay: Overlay, limit: float) -> None:
        self._tensors = overlay.tensors
        self._mapped = MappedReader(self._tensors, overlay.checkpoint.fp8_block, limit)
        self._dummy = DummyReader()

    @property
    def digests(self) -> dict[str, str]:
        return self._mapped.digests | self._dummy.digests

    def read(self, weight: Weight) -> NDArray[Any]:
        return (self._mapped if weight.name in self._tensors else self._dummy).read(weight)

    def note(self, weight: Weight) -> None:
        """Hashes and validates the tensor without returning its values."""
        if weight.name in self._tensors:
            self._mapped.note(weight.name)
        else:
            self._dummy.read(weight)

    def digest(self) -> str:
        return weights_id(self.digests)
