"""A rank's process groups, for tensor, data, expert and pipeline parallelism."""

from typing import Literal, NamedTuple, Protocol

GroupName = Literal["tensor", "data", "upstream", "downstream", "expert"]

SEND_AHEAD_STEPS = 2  # a pipeline stage blocks only when it is more than this far ahead of the next


class RendezvousStore(Protocol):
    """A key-value store for exchanging addresses. Call it from any thread except the event loop's."""

    def put(self, key: str, value: bytes) -> None: ...

    def wait_for(self, key: str) -> bytes: ...


class Group(NamedTuple):
    member: int  # this rank's index in the group
    size: int
    # An empty memfd that all members hold, if they are on one host. The backend sizes it, but does not close it.
    descriptor: int | None
    store: RendezvousStore  # for torch.distributed; no other group sees its keys
    ip: str  # at which the other members reach this rank


class Groups(NamedTuple):
    """None for a group that would have no other member. Every rank joins its groups in this order."""

    tensor: Group | None = None
    data: Group | None = None  # the matching rank of each data-parallel replica, if the replicas share experts
    upstream: Group | None = None  # the matching rank of the previous pipeline stage, then this rank
    downstream: Group | None = None  # this rank, then the matching rank of the next pipeline stage
    expert: Group | None = None  # all ranks that share experts, unless one of the groups above is just those

    @property
    def name_for_experts(self) -> GroupName:
        return "expert" if self.expert else "data" if self.data else "tensor"
