"""Collectives between ranks. All-reduce is an all-gather and a local sum, since NCCL picks its own order to sum in."""

from collections import deque
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, distributed
from torch.nn import functional

from baton.backends.distributed import ProcessGroup
from baton.backends.groups import SEND_AHEAD_STEPS, Groups

_CPU = torch.device("cpu")


class Collectives:
    def __init__(self, groups: Groups, device: torch.device = _CPU) -> None:
        self._device = device
        self._groups = {
            name: ProcessGroup(group, has_gpus=device.type == "cuda")
            for name, group in groups._asdict().items()
            if group
        }
        self._sends: deque[distributed.Work] = deque()

    def all_reduce(self, x: Tensor) -> Tensor:
        return _sum(self._gather("tensor", x))

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        parts = self._gather("tensor", functional.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def gather_rows(self, x: Tensor) -> Tensor:
        counts = self._count_rows(x)
        parts = self._gather("data", functional.pad(x, (0, 0, 0, max(counts) - len(x))))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def scatter_rows(self, x: Tensor, own: Tensor) -> Tensor:
        first_row = sum(self._count_rows(own)[: self._groups["data"].member])
        return _sum(self._gather("data", x))[first_row : first_row + len(own)]

    def send(self, x: Tensor) -> None:
        group = self._groups["downstream"]
        self._sends.append(group.start_send(_message(x)))
        if len(self._sends) > SEND_AHEAD_STEPS:
            group.finish(self._sends.popleft())

    def receive(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        message = _message(torch.empty(rows, width, dtype=dtype, device=self._device))
        self._groups["upstream"].receive(message)
        return message[:-1].view(rows, width)

    def close(self) -> None:
        for group in self._groups.values():
            group.close()

    def _count_rows(self, x: Tensor) -> list[int]:
        """In host memory, so that nothing waits for a GPU."""
        return [int(count) for count in self._gather("data", torch.tensor([len(x)], device=_CPU))]

    def _gather(self, name: str, x: Tensor) -> list[Tensor]:
        group, own = self._groups[name], _message(x)
        messages = [torch.empty_like(own) for _ in range(group.size)]
        group.all_gather(messages, own)
        return [message[:-1].view(x.shape) for message in messages]


def _sum(parts: Sequence[Tensor]) -> Tensor:
    """In the ranks' order, and rounded to 16 bits only once."""
    return reduce(torch.add, (part.float() for part in parts)).to(parts[0].dtype)


def _message(x: Tensor) -> Tensor:
    """Pads x by one value, so that ranks synchronize even in a step with no rows."""
    return functional.pad(x.flatten(), (0, 1))
