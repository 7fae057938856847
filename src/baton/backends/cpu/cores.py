"""Shares cores between workers on a host, through a shared bitmap of busy workers. See csrc/core_share.h."""

import os
import time

from xxhash import xxh3_64_hexdigest

from baton.backends.cpu import _native
from baton.backends.cpu.host_memory import SLOTS, HostMemory

_BITMAP_BYTES = 8
_LOCK_TIMEOUT_S = 5.0
_SWEEP_INTERVAL_S = 1.0


class CoreShare:
    def __init__(self) -> None:
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        name = f"cores/{xxh3_64_hexdigest(repr(cpus).encode())}"
        self.shared = HostMemory(name, _BITMAP_BYTES, lambda memory: None, _LOCK_TIMEOUT_S)
        self._next_sweep = 0.0
        _native.mark_idle(self.shared.memory, self.shared.slot)  # the slot's previous owner may have died while busy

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
