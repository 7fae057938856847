"""Shares cores between workers on a host, through a shared bitmap of busy workers. See csrc/core_share.h."""

import os
import socket
import time
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from baton.backends.cpu import _native
from baton.backends.cpu.host_memory import SLOTS, HostMemory
from baton.core.step import USUAL_CORE_WEIGHT

_BITMAP_BYTES = 8  # a byte for each worker's weight follows
_NETWORK = Path("/proc/self/ns/net")
_LOCK_TIMEOUT_S = 5.0
_SWEEP_INTERVAL_S = 1.0


def cores_id() -> str:
    """Equal in the workers that lend each other cores."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    network = _NETWORK.stat().st_ino if _NETWORK.exists() else 0  # in which their shared memory is named
    return xxh3_64_hexdigest(repr((socket.gethostname(), network, cpus)).encode())


class CoreShare:
    def __init__(self) -> None:
        name = f"weighted cores/{cores_id()}"
        self.shared = HostMemory(name, _BITMAP_BYTES + SLOTS, lambda memory: None, _LOCK_TIMEOUT_S)
        self._next_sweep = 0.0
        _native.mark_idle(self.shared.memory, self.shared.slot)  # the slot's previous owner may have died while busy
        self.set_weight(USUAL_CORE_WEIGHT)

    def set_weight(self, weight: int) -> None:
        self.shared.memory[_BITMAP_BYTES + self.shared.slot] = weight

    @property
    def busy_slots(self) -> list[int]:
        bits = int(self.shared.memory.view("u8")[0])
        return [slot for slot in range(min(bits.bit_length(), SLOTS)) if bits >> slot & 1]

    def sweep(self) -> None:
        """Clears the busy bits of dead workers, at most once per interval, so their cores are used again."""
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + _SWEEP_INTERVAL_S
            for slot in self.busy_slots:
                if slot != self.shared.slot and not self.shared.is_held(slot):
                    _native.mark_idle(self.shared.memory, slot)
