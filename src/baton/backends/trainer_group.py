"""A torch.distributed group in which a trainer, as rank 0, broadcasts tensors."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore, TCPStore

from baton.runtime import net

# A sentinel whose last bytes are a NaN in every float dtype. Except in 8 bits, arithmetic yields other NaNs.
_UNWRITTEN = (0xA5, 0xA5, 0xA5, 0xA5, 0xA5, 0xA5, 0xF5, 0xFF)


class TrainerGroup:
    """Its methods block, and raise `RuntimeError` or `OSError` when the trainer is gone or late."""

    def __init__(self, host: str, port: int, name: str, rank: int, size: int, device: str, timeout_s: float) -> None:
        """Joins over gloo if `device` is "cpu", and otherwise over NCCL."""
        self._device, self._timeout = torch.device(device), timedelta(seconds=timeout_s)
        own_ip = _own_ip_towards(host, port)
        store: Any = TCPStore(host, port, size, is_master=False, timeout=self._timeout)
        # The trainer puts the group's name before its keys, and PyTorch adds the name again and the kind of device.
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = PrefixStore(prefix, store)
        # Built by hand, since PyTorch's helper is private and chooses its own interface.
        if self._device.type == "cpu":
            kind: Any = distributed.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname=own_ip)]
        else:
            if net.is_loopback(own_ip):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # or it would listen on an outer interface
            torch.cuda.set_device(self._device)
            kind = distributed.ProcessGroupNCCL
            options = kind.Options()
        options._timeout = self._timeout
        self._backend = kind(store, rank, size, options)

    def receive(self, name: str, dtype: str, shape: Sequence[int]) -> Tensor:
        tensor = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self._device)
        # gloo silently accepts a broadcast that is too short, so a sentinel in the last value detects one.
        unwritten = torch.tensor(_UNWRITTEN[-tensor.element_size() :], dtype=torch.uint8, device=self._device)
        last_value = tensor.view(-1)[-1:].view(torch.uint8).copy_(unwritten)
        self._backend.broadcast(tensor, 0).wait(self._timeout)
        if tensor.is_floating_point() and torch.equal(last_value, unwritten):
            raise RuntimeError(f"{name} is smaller than shapes and dtypes say, or ends in a NaN")
        return tensor

    def free_memory(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _own_ip_towards(host: str, port: int) -> str:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect(address)  # which sends nothing
        return str(sock.getsockname()[0])
