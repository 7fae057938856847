"""The board on which workers that run on the same cores show which of them have work. See csrc/core_share.h."""

import os
import time

from xxhash import xxh3_64_hexdigest

from baton.backends.cpu import _native
from baton.backends.cpu.host_memory import SLOTS, HostMemory

_BOARD_BYTES = 8
_PATIENCE_S = 5.0
_SWEEP_INTERVAL_S = 1.0


class CoreShare:
    def __init__(self) -> None:
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        name = f"cores/{xxh3_64_hexdigest(repr(cpus).encode())}"
        self.shared = HostMemory(name, _BOARD_BYTES, lambda memory: None, _PATIENCE_S)
        self._next_sweep = 0.0
        _native.mark_idle(self.shared.memory, self.shared.slot)  # its last holder may have died at work

    @property
    def busy_slots(self) -> list[int]:
        bits = int(self.shared.memory.view("u8")[0])
        return [slot for slot in range(min(bits.bit_length(), SLOTS)) if bits >> slot & 1]

    def sweep(self) -> None:
        """Now and then, take back the cores of workers that died at work."""
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + _SWEEP_INTERVAL_S
            for slot in self.busy_slots:
                if slot != self.shared.slot and not self.shared.is_held(slot):
                    _native.mark_idle(self.shared.memory, slot)
