"""The base class that each API extends to format a request's choices as its reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from baton.api import lazy_json
from baton.core.request import ABORTED
from baton.engine.choice import Choice
from baton.errors import RequestError
from baton.http.sessions import Turn

Json = dict[str, Any]


class Reply(ABC):
    def __init__(self, choices: list[Choice], *, stream: bool = False) -> None:
        self.choices = choices
        self.stream = stream
        self.turn: Turn | None = None  # what a session stores once the answer is complete
        self.stored: bytes | None = None  # likewise for `previous_response_id`

    def finished(self, choice: Choice) -> None:
        """Called once for each choice, before its last events.

        An abort is an error, unless the API has a finish reason for it. OpenAI's clients do not retry this status.
        """
        if choice.finish == "abort":
            raise RequestError("the request was aborted", status=ABORTED)

    async def advance(self, choice: Choice, text: str) -> None:  # noqa: B027
        """Called for each output, which added `text`, so that work need not pile up until the end."""

    def lazy_events(self, choice: Choice, text: str) -> list[Json]:
        """The stream's events for the choice's latest output, for `lazy_json` to encode."""
        return []

    def closing_events(self) -> list[Json]:
        """The stream's events once every choice has finished."""
        return []

    @abstractmethod
    def lazy_whole(self) -> Any:
        """The body of an answer that is not streamed, for `lazy_json` to encode. Call it once."""

    def events(self, choice: Choice, text: str) -> list[Json]:
        """A copy with ordinary lists, which later outputs do not change."""
        events: list[Json] = lazy_json.to_builtins(self.lazy_events(choice, text))
        return events

    def whole(self) -> Any:
        return lazy_json.to_builtins(self.lazy_whole())

    def _metadata(self) -> Json:
        return {"weight_version": self.choices[0].weight_version}

    def _for_each_choice(self, describe: Callable[[Choice], Any]) -> lazy_json.LazyList:
        """Scores are freed choice by choice, since freeing millions at once would stall the event loop."""

        def items() -> Iterator[Any]:
            for choice in self.choices:
                item = describe(choice)
                choice.forget_scores()
                yield item

        return lazy_json.LazyList(items())
