"""The interface of a transport. Each end of a link has one, and its messages use the link's channel."""

from collections.abc import Sequence
from typing import Any, Protocol

from baton.transport.receive_regions import Extent, Piece


class Transport(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def message_type(self) -> Any:
        """The type, or union of types, that `on_message` takes."""

    def open_region(self, region: int, extents: Sequence[Extent]) -> None:
        """Open a receive region over these extents. The peer may write once it gets any message sent after this."""

    async def close_region(self, region: int) -> None:
        """Return once no write can land in the region any more, even if the link is lost meanwhile."""

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        """Return once the source may be reused. A message sent after that arrives after the bytes have landed.

        A write to a closed region is dropped. On `ChannelError` the channel is closed, so the transfer can never be
        committed, and the source may be reused too.
        """

    async def on_message(self, message: Any) -> None:
        """Raises `ChannelError` if the peer has violated the protocol."""

    async def close(self) -> None:
        """Free the link's resources, once its channel is closed."""
