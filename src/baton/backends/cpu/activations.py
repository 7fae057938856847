"""Plans activation memory: each op's output gets a buffer, which is reused once no later op reads it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from baton.backends.cpu.offsets import TensorPlace
from baton.memory.allocation import reserve

_FLOAT_BYTES = 4
_LINE_FLOATS = 16


@dataclass(frozen=True, eq=False)
class Buffer:
    """The output of one op."""

    width: int
    per_sample_row: bool
    copies: int = 1  # copies of each row: one per selected MoE expert
    members: int = 1  # the data-parallel group's size, if the buffer gathers all its ranks' rows

    @property
    def stride_floats(self) -> int:
        """Room for whole panels, in an odd number of cache lines so that rows use different cache sets."""
        return ((-(-self.width // _LINE_FLOATS) + 1) | 1) * _LINE_FLOATS

    def size_bytes(self, max_rows: int) -> int:
        """Includes a spare row, because kernels read whole panels and may run past the last row."""
        return (max_rows * self.members * self.copies + 1) * self.stride_floats * _FLOAT_BYTES


@dataclass(frozen=True)
class View:
    """A range of a buffer's columns. This is the backend's tensor type."""

    buffer: Buffer
    first_column: int
    width: int


class Activations:
    def __init__(self, buffers_by_op: Sequence[Sequence[Buffer]], max_rows: int) -> None:
        last_use = {buffer: index for index, buffers in enumerate(buffers_by_op) for buffer in buffers}
        free_offsets_by_size: defaultdict[int, list[int]] = defaultdict(list)
        self._offsets_bytes: dict[Buffer, int] = {}
        size_bytes = 0
        for index, buffers in enumerate(buffers_by_op):
            for buffer in buffers:
                if buffer in self._offsets_bytes:
                    continue
                if free_offsets := free_offsets_by_size[buffer.size_bytes(max_rows)]:
                    self._offsets_bytes[buffer] = free_offsets.pop()  # the latest is likeliest to be cached
                else:
                    self._offsets_bytes[buffer] = size_bytes
                    size_bytes += buffer.size_bytes(max_rows)
            for buffer in dict.fromkeys(buffers):
                if last_use[buffer] == index:
                    free_offsets_by_size[buffer.size_bytes(max_rows)].append(self._offsets_bytes[buffer])
        self.memory = reserve(size_bytes, "activations")

    def place(self, view: View) -> TensorPlace:
        buffer = view.buffer
        offset_bytes = self._offsets_bytes[buffer] + view.first_column * _FLOAT_BYTES
        return TensorPlace(
            offset_bytes, buffer.stride_floats, view.width, buffer.per_sample_row, buffer.copies, buffer.members
        )
