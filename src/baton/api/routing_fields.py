"""The fields that routers add to any request: bootstrap information, data-parallel ranks and failover state."""

from datetime import UTC, datetime, timedelta, timezone
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, structs

from baton.api.params import Name
from baton.config import Port, Role
from baton.core.handoff.protocol import Room
from baton.core.slo import Slo
from baton.engine.disagg.bootstrap_info import BootstrapInfo
from baton.errors import RequestError
from baton.http.frames import Resumed

RoomNumber = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Replica = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Value = TypeVar("Value")

# SGLang's health checks name this host to mean "no peer". It is a public address, and must never be dialled.
_NO_PEER = "2.2.2.2"


class SplitOffer(Struct):
    """Lets the decode worker choose whether to split a request, since only it knows the tokens and its own cache.

    It prepares the prompt once. Then it serves the whole request, or goes on as the decode side of a handoff.
    """

    max_uncached_tokens: int
    bootstrap_host: Name
    bootstrap_port: Port | None
    bootstrap_room: RoomNumber
    bootstrap_signature: Name | None = None


class RoutingFields(Struct, kw_only=True):
    bootstrap_host: Name | list[Name | None] | None = None
    bootstrap_port: Port | list[Port | None] | None = None
    bootstrap_room: RoomNumber | list[RoomNumber | None] | None = None
    bootstrap_signature: Name | None = None
    data_parallel_rank: Replica | None = None
    routed_dp_rank: Replica | None = None  # its newer name
    disagg_prefill_dp_rank: Replica | None = None  # for decode: the prefill worker's rank, if it differs
    # From Baton's own router.
    bootstrap_role: Literal["prefill", "decode"] | None = None  # the worker's role may change in transit
    relay_seed: int | None = None  # for a request with no seed, so that all its workers sample alike
    relay_created: Annotated[int, Meta(ge=0, le=2**33)] | None = None  # when it reached the router, in Unix time
    relay_utc_offset_s: Annotated[int, Meta(gt=-86400, lt=86400)] | None = None  # of the router's clock
    relay_slo: Name | None = None
    relay_waited_s: Annotated[float, Meta(ge=0, le=10**6)] = 0.0  # since it reached the router
    relay_resume: dict[int, Resumed] | None = None  # by choice
    relay_split_offer: SplitOffer | None = None  # sent in place of the bootstrap fields under --handoff auto
    stream: Any = None  # for pings; each API checks it
    rid: Any = None  # for the log; each API checks it
    log_metrics: bool | None = None  # false keeps a request out of the metrics and the log

    @property
    def replica(self) -> int | None:
        return self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank

    def accepting(self, offer: SplitOffer) -> "RoutingFields":
        """The fields for the decode side of the offered split."""
        return structs.replace(
            self,
            bootstrap_host=offer.bootstrap_host,
            bootstrap_port=offer.bootstrap_port,
            bootstrap_room=offer.bootstrap_room,
            bootstrap_signature=offer.bootstrap_signature,
            bootstrap_role="decode",
        )

    def slo(self, own: str | None) -> Slo | None:
        """The worker's own, which no caller may override, or else the router's."""
        try:
            return Slo.parse(text) if (text := own or self.relay_slo) else None
        except ValueError as error:
            raise RequestError(f"relay_slo: {error}", field="relay_slo") from None

    def entry_time(self) -> datetime:
        """The time and zone where the request entered, so that all its workers render one prompt.

        Other routers send neither. The two workers of a split request then agree on UTC.
        """
        if self.relay_created is not None:
            return datetime.fromtimestamp(self.relay_created, timezone(timedelta(seconds=self.relay_utc_offset_s or 0)))
        return datetime.now(UTC) if self.bootstrap_room is not None else datetime.now().astimezone()

    def bootstrap_infos(self, choice_count: int, role: Role) -> list[BootstrapInfo]:
        """One for each choice, or none if the request is not split."""
        host, room = _entry(self.bootstrap_host, 0, 1), _entry(self.bootstrap_room, 0, 1)
        side = self.bootstrap_role or role
        if side == "unified" or host == _NO_PEER or (host is None and room is None):
            return []
        return [self._bootstrap_info(index, choice_count, side) for index in range(choice_count)]

    def _bootstrap_info(self, index: int, count: int, side: Literal["prefill", "decode"]) -> BootstrapInfo:
        host, room = _entry(self.bootstrap_host, index, count), _entry(self.bootstrap_room, index, count)
        if not host or host == _NO_PEER:
            raise RequestError("bootstrap_host is required with bootstrap_room", field="bootstrap_host")
        if room is None:
            raise RequestError("bootstrap_room is required with bootstrap_host", field="bootstrap_room")
        port = _entry(self.bootstrap_port, index, count)
        prefill_replica = self.replica if self.disagg_prefill_dp_rank is None else self.disagg_prefill_dp_rank
        return BootstrapInfo(host, port, Room(room, index), side, self.bootstrap_signature, prefill_replica)


def _entry(value: Value | list[Value | None] | None, index: int, count: int) -> Value | None:
    """Routers send one value, one for each prompt or one for each choice."""
    if isinstance(value, list):
        return value[index * len(value) // count] if value else None
    return value
