"""One answer as it grows: the core's tokens, with their text."""

from msgspec import Struct

from baton.core.handoff.protocol import Room
from baton.core.request import FinishReason, Output, PromptReport, Request
from baton.core.step import Logprobs
from baton.text.stream import Detokenizer, StopStrings
from baton.text.tokenizer import Tokenizer


class TextOptions(Struct, frozen=True):
    stop: tuple[str, ...] = ()
    keep_stop: bool = False  # leave the stop string or token in the text
    skip_special_tokens: bool = True


class Meeting(Struct, frozen=True):
    """Where a split request's two workers find each other."""

    host: str
    port: int | None
    room: Room


class Choice:
    def __init__(self, index: int, request: Request, options: TextOptions, tokenizer: Tokenizer) -> None:
        self.index = index
        self.request = request
        self.text = ""
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt = PromptReport()
        self.retractions = 0
        self.finish: FinishReason | None = None
        self.matched: int | str | None = None  # the stop token or string
        self._keep_stop = options.keep_stop
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=options.skip_special_tokens)
        self._stops = StopStrings(options.stop, keep_stop=options.keep_stop)

    def push(self, output: Output) -> str:
        """Take the next output, and return the text that it adds."""
        self.prompt, self.retractions, self.finish = output.prompt, output.retractions, output.finish
        text = ""
        if output.token is not None:
            self.tokens.append(output.token)
            if output.logprobs is not None:
                self.logprobs.append(output.logprobs)
            if output.finish == "stop":
                self.matched = output.token
            if output.finish != "stop" or self._keep_stop:
                text = self._detokenizer.push(output.token)
        if self.finish:
            text += self._detokenizer.flush()
        text = self._stops.push(text)
        if self._stops.matched is not None:
            self.finish, self.matched = "stop", self._stops.matched
        elif self.finish:
            text += self._stops.flush()
        self.text += text
        return text
