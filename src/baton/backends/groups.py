"""The ranks with which one rank exchanges activations."""

from typing import NamedTuple, Protocol

SEND_AHEAD_STEPS = 2  # a stage waits for the next one only when it is further ahead than this


class RendezvousStore(Protocol):
    """Where a group's members leave each other their addresses. It may be called from any thread but the loop's."""

    def put(self, key: str, value: bytes) -> None: ...

    def wait_for(self, key: str) -> bytes: ...


class Group(NamedTuple):
    member: int  # this rank's place in it
    size: int
    # An empty memory file that every member has, if they are on one host. The backend sizes it, and does not close it.
    descriptor: int | None
    store: RendezvousStore  # for torch.distributed; no other group sees its keys
    ip: str  # at which the other members reach this rank


class Groups(NamedTuple):
    """None for a group that would have no other member. Every rank joins its groups in this order."""

    tensor: Group | None = None
    data: Group | None = None  # the ranks at this rank's place in each replica, if the replicas share experts
    upstream: Group | None = None  # this rank's twin in the stage before, and then itself
    downstream: Group | None = None  # this rank, and then its twin in the stage after
