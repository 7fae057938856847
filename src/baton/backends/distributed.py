"""A process group over torch.distributed: gloo for host tensors, and NCCL for GPU tensors."""

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import PrefixStore
from torch._C._distributed_c10d import Store as TorchStore  # the public name has no type

from baton.backends.groups import Group, RendezvousStore
from baton.errors import SetupError
from baton.runtime import net

_CONNECT_TIMEOUT = timedelta(seconds=60)
# A slow step is not a hang. The engine's heartbeats detect a dead rank, and the engine then closes the group.
_NO_TIMEOUT = timedelta(days=20)
_MESSAGE_TAG, _UNUSED_TAG = 0, 1


class ProcessGroup:
    """Its methods raise `RuntimeError` once a member has left."""

    def __init__(self, group: Group, *, has_gpus: bool = False) -> None:
        """Returns when every member has joined."""
        self.member, self.size = group.member, group.size
        # The time to connect must not include the time that another rank takes to load its weights.
        group.store.put(f"joining {group.member}", b"")
        for member in range(group.size):
            group.store.wait_for(f"joining {member}")
        self._store = _StoreAdapter(group.store)  # PyTorch does not keep the Python half alive
        try:
            self._gloo = _connect(self._store, group)
            self._nccl = _connect_gpus(self._store, group) if has_gpus else None
        except RuntimeError as error:
            raise SetupError(
                f"The ranks cannot connect to each other from {group.ip}: {error}. "
                "Allow TCP between the nodes on every port."
            ) from error

    def all_gather(self, outputs: Sequence[Tensor], x: Tensor) -> None:
        """Gathers every rank's x into `outputs`. All have one shape."""
        self._backend_for(x).allgather([list(outputs)], [x]).wait()

    def all_reduce(self, x: Tensor) -> None:
        """Replaces x with the sum of every rank's. All ranks get the same bits."""
        self._backend_for(x).allreduce([x]).wait()

    def start_send(self, x: Tensor) -> distributed.Work:
        """Sends to the next rank. x must not change until `finish` has returned."""
        work: distributed.Work = self._backend_for(x).send([x], self.member + 1, _MESSAGE_TAG)
        return work

    def finish(self, work: distributed.Work) -> None:
        if self._nccl is None:
            work.wait(_NO_TIMEOUT)
        else:
            work.wait()  # without a timeout only the CUDA stream waits, and the host goes on

    def receive(self, output: Tensor) -> None:
        """Receives from the previous rank."""
        self.finish(self._backend_for(output).recv([output], self.member - 1, _MESSAGE_TAG))

    def close(self) -> None:
        """Thread-safe. Unblocks this rank's collectives, and those of other ranks that wait for it."""
        if self._nccl is not None:
            with suppress(RuntimeError):
                self._nccl.abort()
        # gloo cannot be aborted, but it drops all of its connections when a receive times out.
        for member in set(range(self.size)) - {self.member}:
            with suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], member, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _backend_for(self, x: Tensor) -> Any:
        return self._nccl if x.is_cuda else self._gloo


def _connect(store: TorchStore, group: Group) -> Any:
    """Built by hand: `init_process_group` is global, looks up the host's name, and chooses its own interface."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=group.ip)]
    options._threads = 1
    options._timeout = _CONNECT_TIMEOUT
    backend = gloo(store, group.member, group.size, options)
    backend._set_default_timeout(_NO_TIMEOUT)
    return backend


def _connect_gpus(store: TorchStore, group: Group) -> Any:
    """Each member must have a GPU of its own. NCCL makes its connections at the first exchange."""
    if net.is_loopback(group.ip):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # or it would listen on an outer interface
    # The engine monitors the ranks. PyTorch's watchdog would poll the store, and kill a process that is only slow.
    for watch in ("TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_PROPAGATE_ERROR"):
        os.environ.setdefault(watch, "0")
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _NO_TIMEOUT
    return nccl(PrefixStore("nccl", store), group.member, group.size, options)


class _StoreAdapter(TorchStore):
    """The subset of PyTorch's `Store` that gloo and NCCL use."""

    def __init__(self, store: RendezvousStore) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: str | bytes) -> None:
        self._store.put(key, value.encode() if isinstance(value, str) else value)

    def clone(self) -> "_StoreAdapter":
        return self

    def get(self, key: str) -> bytes:
        return self._store.wait_for(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._store.wait_for(key)
