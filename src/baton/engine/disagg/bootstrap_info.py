"""The fields by which a split request's prefill and decode workers find each other."""

from typing import Literal

from msgspec import Struct

from baton.core.handoff.protocol import Room


class BootstrapInfo(Struct, frozen=True):
    host: str  # of the prefill worker's bootstrap service
    port: int | None
    room: Room
    side: Literal["prefill", "decode"]  # the phase that this worker serves
    signature: str | None = None  # of the address, by a caller that holds the cluster key
    prefill_replica: int | None = None

    def replica_among(self, count: int, named: int | None) -> int:
        """The replica that serves the request. The index wraps, since the workers' replica counts may differ."""
        return (self.room.number if named is None else named) % count
