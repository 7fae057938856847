"""What a dialect gives back once it has read a request."""

from abc import ABC, abstractmethod
from typing import Any

from baton.engine.choice import Choice
from baton.sessions import Turn

Json = dict[str, Any]


class Reply(ABC):
    def __init__(self, choices: list[Choice], *, stream: bool = False) -> None:
        self.choices = choices
        self.stream = stream
        self.turn: Turn | None = None  # what a session is to remember, once the answer is complete

    def finished(self, choice: Choice) -> None:  # noqa: B027
        """Called once for each choice, before its last events."""

    async def advance(self, choice: Choice, text: str) -> None:  # noqa: B027
        """Called for each output, which added `text`, so that work need not pile up until the end."""

    def events(self, choice: Choice, text: str) -> list[Json]:
        """The stream's events for the choice's latest output, which added `text`."""
        return []

    def closing_events(self) -> list[Json]:
        """The stream's events once every choice has finished."""
        return []

    @abstractmethod
    def whole(self) -> Any:
        """The body of an answer that is not streamed."""
