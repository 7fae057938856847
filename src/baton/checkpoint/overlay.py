"""Online weight updates: validates the tensors that a trainer pushes, and reads them over the checkpoint's."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from baton.checkpoint.checkpoint import Checkpoint
from baton.checkpoint.names import OLD_BUFFER, normalize_names
from baton.checkpoint.quantized.fp8 import SCALES_SUFFIX, Fp8Method, fp8_tensor
from baton.checkpoint.quantized.methods import LEAVES, canonical_part_name
from baton.checkpoint.reader import TensorReader
from baton.checkpoint.safetensors_files import HEADER_LENGTH_BYTES, read_header, stored_tensors
from baton.checkpoint.stored import FP8_DTYPE, PLAIN_DTYPES, StoredTensor
from baton.checkpoint.tensors import DenseTensor, Tensor
from baton.errors import RequestError, SetupError
from baton.models.decoder import LM_HEAD
from baton.ops.trace import weights_of
from baton.ops.weights import Shape, Weight

_HEADER_BYTES_PER_TENSOR, _SPARE_HEADER_BYTES = 512, 2**20


class TensorIndex:
    """The names and shapes of a model's tensors, against which a weight update is checked."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._names = checkpoint, checkpoint.model.names
        self._shapes = {weight.name: weight.stored_shape for weight in weights_of(checkpoint.model)}
        if isinstance(checkpoint.method, Fp8Method):
            block = checkpoint.method.block
            matrices = {name: shape for name, shape in self._shapes.items() if len(shape) == 2}
            self._shapes |= {name + SCALES_SUFFIX: block.grid(shape) for name, shape in matrices.items()}
        self._known = {*self._shapes, LM_HEAD}
        self._unused: set[str] = set()  # such as buffers, which a trainer sends along with the rest
        with suppress(SetupError):  # dummy weights and GGUF have no such files
            self._unused = (
                set(map(self._canonical_name, stored_tensors(checkpoint.path, self._names))) - self._shapes.keys()
            )

    def weight(self, name: str) -> Weight:
        """The unsharded weight with this name, which may be canonical or as stored."""
        [(normalized, _)] = normalize_names([StoredTensor(name, Path(), 0, 0, "", ())], self._names)
        if (own := self._canonical_name(normalized)) not in self._shapes:
            raise RequestError(f"the model has no tensor {name[:200]!r}")
        return Weight(own, self._shapes[own])

    def check(self, path: Path) -> dict[str, StoredTensor]:
        """Validates a pushed safetensors file, and returns those of its tensors that the model uses."""
        self._check_header_length(path)
        try:
            given = list(normalize_names(read_header(path), self._names))
        except SetupError as error:
            cause = " ".join(str(error.__cause__).split())[:200]
            raise RequestError(f"the tensors are not a whole safetensors file ({cause}); pickle is refused") from None
        if not given:
            raise RequestError("the update has no tensors")
        tensors: dict[str, StoredTensor] = {}
        for normalized, tensor in given:
            if (name := self._canonical_name(normalized)) not in self._shapes:
                module, _, leaf = name.rpartition(".")
                if leaf in LEAVES and f"{module}.weight" in self._shapes:
                    raise RequestError(
                        f"{tensor.name} is part of a quantized matrix, which cannot be pushed; "
                        "save the checkpoint, and use /update_weights_from_disk"
                    )
                if name in self._unused or OLD_BUFFER.search(name):
                    continue
                raise RequestError(f"the model has no tensor {tensor.name[:200]!r}")
            if name in self._checkpoint.tensors and (formats := self._checkpoint.tensors[name].integer_formats):
                raise RequestError(
                    f"{tensor.name} is served as {formats[0].name}, which cannot take pushed values; "
                    "quantize the new weights alike, and use /update_weights_from_disk"
                )
            self._check_one(tensor, self._shapes[name], takes_fp8=name + SCALES_SUFFIX in self._shapes)
            if (other := tensors.setdefault(name, tensor)) is not tensor and not other.has_values_of(tensor):
                raise RequestError(f"{other.name} and {tensor.name} differ, but the model has one tensor for both")
        scaled = {name for name, tensor in tensors.items() if tensor.dtype == FP8_DTYPE}
        with_scales = {name.removesuffix(SCALES_SUFFIX) for name in tensors if name.endswith(SCALES_SUFFIX)}
        if lone := min(scaled ^ with_scales, default=None):
            raise RequestError(f"send {lone} in fp8 and {lone}{SCALES_SUFFIX} together")
        return tensors

    def _canonical_name(self, normalized: str) -> str:
        name = canonical_part_name(normalized, self._known)
        return self._checkpoint.model.head.name if name == LM_HEAD else name  # which may be the embedding

    def _check_header_length(self, path: Path) -> None:
        """Parsing holds the GIL, so a header may be only as long as the model's tensors can need."""
        limit_bytes = _SPARE_HEADER_BYTES + _HEADER_BYTES_PER_TENSOR * (len(self._shapes) + len(self._unused))
        with path.open("rb") as file:
            length_bytes = int.from_bytes(os.pread(file.fileno(), HEADER_LENGTH_BYTES, 0), "little")
        if limit_bytes < length_bytes < path.stat().st_size:
            raise RequestError(f"the safetensors header is over this model's limit of {limit_bytes} bytes")

    def _check_one(self, tensor: StoredTensor, shape: Shape, takes_fp8: bool) -> None:
        if tensor.dtype not in PLAIN_DTYPES and not (takes_fp8 and tensor.dtype == FP8_DTYPE):
            raise RequestError(f"{tensor.name} has the dtype {tensor.dtype}; send bfloat16, float16 or float32")
        if tensor.shape != shape:
            raise RequestError(f"{tensor.name} has the shape {list(tensor.shape)}, and the model's is {list(shape)}")


@dataclass(frozen=True)
class Overlay:
    """A checkpoint, and the tensors that have been pushed over it."""

    checkpoint: Checkpoint
    pushed: Mapping[str, StoredTensor] = field(default_factory=dict)

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors, method = dict(self.checkpoint.tensors), self.checkpoint.method
        for name, stored in self.pushed.items():
            if stored.dtype == FP8_DTYPE:
                assert isinstance(method, Fp8Method)
                tensors[name] = fp8_tensor(stored, self.pushed[name + SCALES_SUFFIX], method.block)
            elif not name.endswith(SCALES_SUFFIX):
                tensors[name] = DenseTensor(stored)
        for name, tensor in list(tensors.items()):  # so that FP8 scales can be read back by name too
            if SCALES_SUFFIX in tensor.parts:
                tensors[name + SCALES_SUFFIX] = DenseTensor(tensor.parts[SCALES_SUFFIX])
        return tensors

    def reader(self, limit: float) -> TensorReader:
        return replace(self.checkpoint, tensors=self.tensors).reader(limit)
