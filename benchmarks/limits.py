"""How fast all of this machine's cores can read memory, and multiply and add. It needs a C compiler."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from baton.memory.allocation import reserve
from baton.runtime.machine import usable_cores

SHARE_BYTES = 256 * 2**20  # for each thread, and far more than its caches hold
READS = 4
MULTIPLY_ROUNDS = 20_000_000
TRIES = 7


class Limits:
    def __init__(self):
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
            subprocess.run(["cc", *flags, source, "-o", library], check=True)
            self._native = ctypes.CDLL(library)
        self._native.read_bytes.restype = self._native.multiply_add.restype = ctypes.c_double
        self._shares = np.split(reserve(usable_cores() * SHARE_BYTES, "the benchmark"), usable_cores())
        for share in self._shares:
            share.view(np.float32).fill(1)

    def read_bytes_per_s(self):
        def read(share):
            arguments = ctypes.c_void_p(share.ctypes.data), ctypes.c_size_t(share.size)
            return sum(self._native.read_bytes(*arguments) for _ in range(READS))

        return self._best_rate(read)

    def flops_per_s(self):
        return self._best_rate(lambda _: self._native.multiply_add(ctypes.c_size_t(MULTIPLY_ROUNDS)))

    def _best_rate(self, work):
        rates = []
        with ThreadPoolExecutor(len(self._shares)) as threads:
            for _ in range(TRIES):
                started = time.perf_counter()
                rates.append(sum(threads.map(work, self._shares)) / (time.perf_counter() - started))
        return max(rates)
