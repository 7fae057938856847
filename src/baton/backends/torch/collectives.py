"""Collectives between ranks."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.nn import functional

from baton.backends.distributed import ProcessGroup
from baton.backends.groups import SEND_AHEAD_STEPS, Groups
from baton.layout.parallel import ExpertShards

_CPU = torch.device("cpu")


class Collectives:
    def __init__(self, groups: Groups, device: torch.device = _CPU) -> None:
        self._groups = {
            name: ProcessGroup(group, has_gpus=device.type == "cuda")
            for name, group in groups._asdict().items()
            if group
        }
        self._name_for_experts = groups.name_for_experts
        self._sends: deque[distributed.Work] = deque()

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._sum("tensor", x)

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return torch.cat(self._gather_uneven("tensor", x, widths), dim=1)

    def gather_rows(self, x: Tensor) -> Tensor:
        counts = self._count_rows(x)
        parts = self._gather("data", functional.pad(x, (0, 0, 0, max(counts) - len(x))))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def gather_expert_columns(self, shards: ExpertShards, inner: Tensor) -> Tensor:
        """Joins the inner columns of the ranks that have this rank's experts."""
        if shards.own.inner == shards.whole.inner:
            return inner
        parts = self._gather_uneven(self._name_for_experts, inner, [len(each.inner) for each in shards.each])
        by_rank = zip(shards.each, parts, strict=True)
        return torch.cat([part for shard, part in by_rank if shard.experts == shards.own.experts], dim=1)

    def sum_experts(self, shards: ExpertShards, x: Tensor, own: Tensor) -> Tensor:
        """Adds up the ranks' sums over their own experts, for the rows that `own` gave to `gather_rows`."""
        first_row = sum(self._count_rows(own)[: self._groups["data"].member]) if "data" in self._groups else 0
        if shards.own.experts == shards.whole.experts:  # each rank has its own columns of the whole sum
            widths = [len(each.hidden) for each in shards.each]
            total = torch.cat(self._gather_uneven(self._name_for_experts, x, widths), dim=1)
        else:
            columns = shards.own.hidden
            total = self._sum(self._name_for_experts, functional.pad(x, (columns.start, own.shape[1] - columns.stop)))
        return total[first_row : first_row + len(own)]

    def send(self, x: Tensor) -> None:
        group = self._groups["downstream"]
        self._sends.append(group.start_send(_message(x)))
        if len(self._sends) > SEND_AHEAD_STEPS:
            group.finish(self._sends.popleft())

    def receive(self, output: Tensor) -> None:
        message = _message(output)
        self._groups["upstream"].receive(message)
        output.copy_(message[:-1].view(output.shape))

    def close(self) -> None:
        for group in self._groups.values():
            group.close()

    def _count_rows(self, x: Tensor) -> list[int]:
        """In host memory, so that nothing waits for a GPU."""
        return [int(count) for count in self._gather("data", torch.tensor([len(x)], device=_CPU))]

    def _sum(self, name: str, x: Tensor) -> Tensor:
        self._groups[name].all_reduce(message := _message(x))
        return message[:-1].view(x.shape)

    def _gather_uneven(self, name: str, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        parts = self._gather(name, functional.pad(x, (0, max(widths) - x.shape[1])))
        return [part[:, :width] for part, width in zip(parts, widths, strict=True)]

    def _gather(self, name: str, x: Tensor) -> list[Tensor]:
        group, own = self._groups[name], _message(x)
        messages = [torch.empty_like(own) for _ in range(group.size)]
        group.all_gather(messages, own)
        return [message[:-1].view(x.shape) for message in messages]


def _message(x: Tensor) -> Tensor:
    """Pads x by one value, so that ranks synchronize even in a step with no rows."""
    return functional.pad(x.flatten(), (0, 1))
