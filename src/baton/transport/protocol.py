"""What every transport offers. One is made for each end of a link, and its messages use the link's channel."""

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
        """Let the peer write these regions. It may start when it gets any message sent after this call."""

    async def close_region(self, region: int) -> None:
        """Return once no write can land in the window any more, even if the link is lost meanwhile."""

    async def write(self, region: int, pieces: Sequence[Piece]) -> None:
        """Return once the source may be reused. A message sent after that finds the bytes in place.

        A write to a closed window is dropped. On `ChannelError` the channel is closed, so the peer will never be
        told that the bytes are good, and the source may be reused too.
        """

    async def on_message(self, message: Any) -> None:
        """Raises `ChannelError` if the peer has broken the rules."""

    async def close(self) -> None:
        """Give up what was held for the link, once its channel is closed."""
