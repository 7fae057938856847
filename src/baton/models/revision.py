"""A checkpoint with pushed tensors standing in for some of its own: which it takes, and how the whole is read."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from baton.backends.survey import weights_of
from baton.backends.weights import Shape, Weight
from baton.errors import RequestError, SetupError
from baton.models import fp8
from baton.models.checkpoint import Checkpoint
from baton.models.dummy import DummyReader
from baton.models.spelling import StoredTensor, respell
from baton.models.tensors import PLAIN_DTYPES, MappedReader, read_header, stored_tensors, weights_id

_HEAD = "lm_head.weight"


class Catalogue:
    """The tensors that a model takes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._shapes = {weight.name: weight.stored_shape for weight in weights_of(checkpoint.model)}
        self._shapes |= {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
        if block := checkpoint.fp8_block:
            matrices = {name: shape for name, shape in self._shapes.items() if len(shape) == 2}
            self._shapes |= {name + fp8.SCALES_SUFFIX: block.grid(shape) for name, shape in matrices.items()}
        self._unused: set[str] = set()  # such as buffers, which a trainer sends along with the rest
        with suppress(SetupError):  # made-up weights have no files
            self._unused = stored_tensors(checkpoint.folder).keys() - self._shapes.keys() - {_HEAD}

    def weight(self, name: str) -> Weight:
        """The whole tensor that has this name, in any spelling."""
        [(spelled, _)] = respell([StoredTensor(name, Path(), 0, 0, "", ())])
        if (own_name := self._untied(spelled)) not in self._shapes:
            raise RequestError(f"the model has no tensor {name[:200]!r}")
        return Weight(own_name, self._shapes[own_name])

    def check(self, path: Path) -> dict[str, StoredTensor]:
        """The file's tensors that the model uses, if all of them suit it."""
        try:
            given = list(respell(read_header(path)))
        except SetupError as error:
            cause = " ".join(str(error.__cause__).split())[:200]
            raise RequestError(f"the tensors are not a whole safetensors file ({cause}); pickle is refused") from None
        if not given:
            raise RequestError("the update has no tensors")
        tensors: dict[str, StoredTensor] = {}
        for spelled, tensor in given:
            if spelled in self._unused:
                continue
            if (name := self._untied(spelled)) not in self._shapes:
                raise RequestError(f"the model has no tensor {tensor.name[:200]!r}")
            self._check_one(tensor, self._shapes[name], takes_fp8=name + fp8.SCALES_SUFFIX in self._shapes)
            if (other := tensors.setdefault(name, tensor)) is not tensor and _digest(other) != _digest(tensor):
                raise RequestError(f"{other.name} and {tensor.name} differ, but the model has one tensor for both")
        scaled = {name for name, tensor in tensors.items() if tensor.dtype == fp8.DTYPE}
        with_scales = {name.removesuffix(fp8.SCALES_SUFFIX) for name in tensors if name.endswith(fp8.SCALES_SUFFIX)}
        if lone := min(scaled ^ with_scales, default=None):
            raise RequestError(f"send {lone} in fp8 and {lone}{fp8.SCALES_SUFFIX} together")
        return tensors

    def _untied(self, name: str) -> str:
        return self._checkpoint.model.embedding.name if name == _HEAD and name not in self._shapes else name

    def _check_one(self, tensor: StoredTensor, shape: Shape, takes_fp8: bool) -> None:
        if tensor.dtype not in PLAIN_DTYPES and not (takes_fp8 and tensor.dtype == fp8.DTYPE):
            raise RequestError(f"{tensor.name} has the dtype {tensor.dtype}; send bfloat16, float16 or float32")
        if tensor.shape != shape:
            raise RequestError(f"{tensor.name} has the shape {list(tensor.shape)}, and the model's is {list(shape)}")


def _digest(tensor: StoredTensor) -> str:
    reader = MappedReader({"": tensor}, None)
    reader.note("")
    return reader.digests[""]


@dataclass(frozen=True)
class Revision:
    """A checkpoint, and the tensors that have been pushed over it."""

    checkpoint: Checkpoint
    pushed: Mapping[str, StoredTensor] = field(default_factory=dict)

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return {**self.checkpoint.tensors, **self.pushed}


class RevisionReader:
    def __init__(self, revision: Revision) -> None:
        self._tensors = revision.tensors
        self._mapped = MappedReader(self._tensors, revision.checkpoint.fp8_block)
        self._dummy = DummyReader()

    @property
    def digests(self) -> dict[str, str]:
        return self._mapped.digests | self._dummy.digests

    def read(self, weight: Weight) -> NDArray[Any]:
        return (self._mapped if weight.name in self._tensors else self._dummy).read(weight)

    def note(self, weight: Weight) -> None:
        """Hash it, as reading it would."""
        if weight.name in self._tensors:
            self._mapped.note(weight.name)
        else:
            self._dummy.read(weight)

    def digest(self) -> str:
        return weights_id(self.digests)
