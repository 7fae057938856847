"""What a dialect gives back once it has read a request."""

from typing import Any, Protocol

from baton.engine.choice import Choice

Json = dict[str, Any]


class Reply(Protocol):
    choices: list[Choice]
    stream: bool

    def events(self, choice: Choice, text: str) -> list[Json]:
        """The stream's events for the choice's latest token, which added `text`."""

    def closing_events(self) -> list[Json]:
        """The stream's events once every choice has finished."""

    def whole(self) -> Json | list[Json]:
        """The body of an answer that is not streamed."""
