"""One of a request's answers: its tokens, their incremental detokenization, and its stop strings."""

from array import array
from collections.abc import Iterator
from itertools import zip_longest

from msgspec import Struct
from msgspec.structs import replace

from baton.core.request import DraftCounts, FinishReason, Output, PromptReport, Request
from baton.core.step import Logprobs
from baton.engine.answer_budget import AnswerBudget
from baton.engine.timings import RequestTimings
from baton.http.frames import Resumed
from baton.text.chat.events import BlockEnd, CallStart, Event, Text
from baton.text.chat.parser import AnswerLayout, AnswerParser
from baton.text.stream import Detokenizer, StopStrings
from baton.text.tokenizer import Tokenizer


class TextOptions(Struct, frozen=True):
    stop: tuple[str, ...] = ()
    keep_stop: bool = False  # leave the stop string or token in the text
    skipped_tokens: frozenset[int] = frozenset()
    starts_text: bool = False  # the answer is decoded as a text of its own, and not as the rest of the prompt
    answer_layout: AnswerLayout | None = None  # of a chat, whose text is parsed into events


class Choice:
    def __init__(self, index: int, request: Request, options: TextOptions, tokenizer: Tokenizer) -> None:
        self.index = index
        self.request = request
        self.weight_version = ""  # of the weights that generate it; set when it enters the worker
        self.text_chars = 0
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []  # one for each token, or one for the next position if no token was asked for
        self.budget: AnswerBudget | None = None  # limits the logprobs; shared by the choices of a call
        self.offsets_chars = array("i")  # of each scored token, in the text before a stop string has cut it
        self.outputs = 0
        self.delivered: Resumed | None = None  # what the client received before a failover
        self.first_new_token = 0  # the index of the latest output's token, if it had one
        self.prompt = PromptReport()
        self.retractions = 0
        self.drafts = DraftCounts()  # on this worker
        self.timings = RequestTimings()
        self.is_aborted = False
        self.finish: FinishReason | None = None
        self.matched: int | str | None = None  # the stop token or string
        self.may_end_early = bool(options.stop or request.stop_token_ids or request.constraint)
        self._keep_stop = options.keep_stop
        self._text_pieces: list[str] = []
        self._detokenizer = Detokenizer(tokenizer, options.skipped_tokens, starts_text=options.starts_text)
        self._stops = StopStrings(options.stop, keep_stop=options.keep_stop)
        self.events: list[Event] = []  # of a chat's latest output
        self._parser = options.answer_layout and AnswerParser(options.answer_layout)
        closer = options.answer_layout and options.answer_layout.reasoning.closer
        self._stop_after_reasoning = closer if closer in options.stop else None

    @property
    def text(self) -> str:
        self._text_pieces = ["".join(self._text_pieces)]
        return self._text_pieces[0]

    @property
    def is_replaying(self) -> bool:
        """Whether the client received the latest output before a failover."""
        return self.delivered is not None and self.outputs <= self.delivered.outputs

    def with_replay(self, output: Output) -> Iterator[Output]:
        """After a failover, yield the earlier outputs before the first new one, to rebuild the text state."""
        if self.delivered is None:
            yield output
        elif self.outputs:
            yield replace(output, prompt=self.prompt)
        else:
            earlier, scores = self.request.earlier_output[:-1], output.prompt.logprobs
            first = len(scores) - len(earlier) if self.request.logprobs else len(scores)
            report = PromptReport(self.delivered.cached_tokens, self.delivered.transferred_tokens, scores[:first])
            for token, score in zip_longest(earlier, scores[first:]):
                yield replace(output, token=token, logprobs=score, finish=None, prompt=report)
            yield replace(output, prompt=report)

    def push(self, output: Output) -> str:
        """Take the next output, and return the text that it adds."""
        self.prompt, self.retractions, self.finish = output.prompt, output.retractions, output.finish
        self.drafts = output.drafts
        if not self.outputs:
            self.timings.mark("first_output")
        self.outputs += 1
        self.first_new_token = len(self.tokens)
        if output.logprobs is not None:
            self.logprobs.append(output.logprobs)
        text = ""
        if output.token is not None:
            self.tokens.append(output.token)
            if output.logprobs is not None:
                self.offsets_chars.append(self._detokenizer.next_offset_chars(output.token))
            if output.token in self.request.stop_token_ids:
                self.matched = output.token
            if self.matched is None or self._keep_stop:
                text = self._detokenizer.push(output.token)
        if self.finish:
            text += self._detokenizer.flush()
        text = self._parse(self._parser, text) if self._parser else self._up_to_stop(text, is_last=bool(self.finish))
        if self._stops.matched is not None:
            self.finish, self.matched = "stop", self._stops.matched
        self._text_pieces.append(text)
        self.text_chars += len(text)
        return text

    def abort(self) -> str:
        return self.push(Output(self.request.id, None, None, "abort", self.prompt, self.retractions, self.drafts))

    def scored_tokens(self, first: int = 0, end: int | None = None) -> Iterator[tuple[int, Logprobs]]:
        return zip(self.tokens[first:end], self.logprobs[first:end], strict=False)

    def forget_scores(self) -> None:
        """Free the logprobs. A reader that still needs them holds its own reference."""
        self.logprobs, self.prompt = [], replace(self.prompt, logprobs=())

    def _up_to_stop(self, text: str, *, is_last: bool) -> str:
        if len(self.tokens) < self.request.min_new_tokens:
            self._stops.exempt_chars = max(self._stops.exempt_chars, len(text))
        passed = self._stops.push(text)
        return passed + self._stops.flush() if is_last and self._stops.matched is None else passed

    def _parse(self, parser: AnswerParser, text: str) -> str:
        """Stop strings cut a chat's text, and neither its reasoning nor its calls. Returns the text that passes."""
        self.events = []
        parsed = parser.push(text, is_last=bool(self.finish), is_cut=self.finish not in (None, "stop"))
        for event in [*parsed, None] if self.finish else parsed:
            is_text = isinstance(event, Text)
            if passed := self._up_to_stop(event.text if isinstance(event, Text) else "", is_last=not is_text):
                self.events.append(Text(passed))
            if event and not is_text:
                self.events.append(event)
            if isinstance(event, CallStart):
                self._stop_after_reasoning = None
            elif isinstance(event, BlockEnd):
                self._stops.matched = self._stop_after_reasoning
            if self._stops.matched is not None:
                break
        if len(self.tokens) < self.request.min_new_tokens:  # the parser may pass this on with a later token
            self._stops.exempt_chars = parser.unread_chars
        return "".join(event.text for event in self.events if isinstance(event, Text))
