"""One of a request's answers: its tokens, their incremental detokenization, and its stop strings."""

from array import array
from collections.abc import Iterator
from itertools import zip_longest

from msgspec import Struct
from msgspec.structs import replace

from baton.core.request import FinishReason, Output, PromptReport, Request
from baton.core.step import Logprobs
from baton.engine.answer_budget import AnswerBudget
from baton.engine.timings import RequestTimings
from baton.http.frames import Resumed
from baton.text.parsers import END_THINK
from baton.text.stop_scope import ChatLayout, StopScope
from baton.text.stream import Detokenizer, StopStrings
from baton.text.tokenizer import Tokenizer


class TextOptions(Struct, frozen=True):
    stop: tuple[str, ...] = ()
    keep_stop: bool = False  # leave the stop string or token in the text
    skipped_tokens: frozenset[int] = frozenset()
    starts_text: bool = False  # the answer is decoded as a text of its own, and not as the rest of the prompt
    chat_layout: ChatLayout | None = None  # without one, a stop string counts anywhere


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
        self.timings = RequestTimings()
        self.is_aborted = False
        self.finish: FinishReason | None = None
        self.matched: int | str | None = None  # the stop token or string
        self.may_end_early = bool(options.stop or request.stop_token_ids or request.constraint)
        self._keep_stop = options.keep_stop
        self._text_pieces: list[str] = []
        self._detokenizer = Detokenizer(tokenizer, options.skipped_tokens, starts_text=options.starts_text)
        self._stops = StopStrings(options.stop, keep_stop=options.keep_stop)
        self._stop_scope: StopScope | None = None
        if options.stop and options.chat_layout:
            self._stop_scope = StopScope(options.chat_layout, stops_at_end_of_reasoning=END_THINK in options.stop)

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
        text = self._up_to_stop(text)
        if self._stops.matched is not None:
            self.finish, self.matched = "stop", self._stops.matched
        elif self.finish:
            text += self._stops.flush()
        self._text_pieces.append(text)
        self.text_chars += len(text)
        return text

    def abort(self) -> str:
        return self.push(Output(self.request.id, None, None, "abort", self.prompt, self.retractions))

    def scored_tokens(self, first: int = 0, end: int | None = None) -> Iterator[tuple[int, Logprobs]]:
        return zip(self.tokens[first:end], self.logprobs[first:end], strict=False)

    def forget_scores(self) -> None:
        """Free the logprobs. A reader that still needs them holds its own reference."""
        self.logprobs, self.prompt = [], replace(self.prompt, logprobs=())

    def _up_to_stop(self, text: str) -> str:
        if len(self.tokens) < self.request.min_new_tokens:
            self._stops.exempt_chars += len(text)
        if self._stop_scope is None:
            return self._stops.push(text)
        passed = ""
        for piece, may_stop in self._stop_scope.push(text, is_last=bool(self.finish)):
            passed += self._stops.push(piece, may_stop=may_stop)
            if self._stops.matched is not None:
                break
        return passed
