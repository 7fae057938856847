"""Scatter and gather, for values that are split over several buffers."""

from baton.storage.protocol import Buffers


def size_bytes_of(buffers: Buffers) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def gather(value: Buffers, memory: memoryview) -> None:
    """Copy `value` to the start of `memory`."""
    for buffer in value:
        memory[: buffer.nbytes] = buffer.cast("B")
        memory = memory[buffer.nbytes :]


def scatter(memory: memoryview, target: Buffers) -> None:
    """Fill `target` from the start of `memory`."""
    for buffer in target:
        buffer.cast("B")[:] = memory[: buffer.nbytes]
        memory = memory[buffer.nbytes :]
