"""Pools that are reached only by copies: on a GPU if there is one, and else with the CPU standing in."""

import os
import threading
from contextlib import contextmanager

import torch

from baton.backends.pool import sealed_file
from baton.backends.torch.device import Device
from baton.backends.torch.pool import share
from baton.backends.torch.pool_memory import TensorMemory
from baton.memory.allocation import map_file

DEVICE_NAME = "cuda:0" if torch.cuda.is_available() else "cpu"


class GatedDevice(Device):
    """While `held`, its streams do not get to their marks."""

    def __init__(self, name):
        super().__init__(name)
        self.is_waited_for = threading.Event()
        self._may_finish = threading.Event()
        self._may_finish.set()

    @contextmanager
    def held(self):
        self.is_waited_for.clear()
        self._may_finish.clear()
        try:
            yield
        finally:
            self._may_finish.set()

    def new_stream(self):
        stream = super().new_stream()
        mark_of = stream.mark

        def gated_mark():
            mark = mark_of()
            wait = mark.wait
            mark.wait = lambda: (self.is_waited_for.set(), self._may_finish.wait(30), wait())
            return mark

        stream.mark = gated_mark
        return stream


class DevicePool:
    def __init__(self, size_bytes, device_name=DEVICE_NAME):
        self.device = GatedDevice(device_name)
        if self.device.is_gpu:
            self.tensor = torch.zeros(size_bytes, dtype=torch.uint8, device=device_name)
            torch.cuda.synchronize()
            self.descriptor = share(self.tensor)
        else:
            self.descriptor = sealed_file(size_bytes)
            self.tensor = torch.from_numpy(map_file(self.descriptor, size_bytes))
        self.memory = TensorMemory(self.tensor, self.device)

    def __getitem__(self, part):
        return self.tensor[part].cpu().numpy().tobytes()

    def __setitem__(self, part, content):
        self.tensor[part].copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        if self.device.is_gpu:
            torch.cuda.synchronize()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self.descriptor)
