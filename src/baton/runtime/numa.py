"""The host's NUMA nodes, and binding this process to some of them."""

import ctypes
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # the system call, which only libnuma wraps
_PREFERRED, _PREFERRED_MANY = 1, 5
_MASK_BITS = 1024


class NumaBinding(NamedTuple):
    nodes: list[int]
    cpus: list[int]


def cpus_by_node(root: Path = Path("/")) -> dict[int, list[int]]:
    """Only the nodes on which this process may run."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    nodes = {
        int(path.parent.name.removeprefix("node")): sorted(allowed & _numbers(path.read_text()))
        for path in root.glob("sys/devices/system/node/node[0-9]*/cpulist")
    }
    return {node: cpus for node, cpus in sorted(nodes.items()) if cpus}


def bind(binding: NumaBinding) -> None:
    """Memory is preferred and not required, so a full node spills over instead of getting the process killed."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), binding.cpus)
    if number := _SET_MEMPOLICY.get(platform.machine()):
        mask = sum(1 << node for node in binding.nodes).to_bytes(_MASK_BITS // 8, "little")
        mode = _PREFERRED if len(binding.nodes) == 1 else _PREFERRED_MANY
        # New threads inherit this. Where a container forbids it, pages still go to the node that touches them first.
        ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(mode), mask, ctypes.c_ulong(_MASK_BITS))


def _numbers(ranges: str) -> set[int]:
    """From a list such as 0-3,8."""
    bounds = (part.split("-") for part in ranges.strip().split(",") if part)
    return {number for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)}
