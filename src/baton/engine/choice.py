"""One answer as it grows: the core's tokens, with their text."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from baton.core.handoff.protocol import Room
from baton.core.request import FinishReason, Output, PromptReport, Request
from baton.core.step import Logprobs
from baton.engine.answer_budget import AnswerBudget
from baton.engine.stopwatch import Stopwatch
from baton.frames import Resumed
from baton.text.stream import Detokenizer, StopStrings
from baton.text.tokenizer import Tokenizer


class TextOptions(Struct, frozen=True):
    stop: tuple[str, ...] = ()
    keep_stop: bool = False  # leave the stop string or token in the text
    skipped_tokens: frozenset[int] = frozenset()


class Meeting(Struct, frozen=True):
    """Where a split request's two workers find each other."""

    host: str
    port: int | None
    room: Room
    side: Literal["prefill", "decode"]  # this worker's part
    signature: str | None = None  # of the address, by a caller that holds the cluster key
    prefill_replica: int | None = None

    def replica_among(self, count: int, named: int | None) -> int:
        """The two workers may have unlike numbers of replicas, and are both sent the same choice."""
        return (self.room.number if named is None else named) % count


class Choice:
    def __init__(self, index: int, request: Request, options: TextOptions, tokenizer: Tokenizer) -> None:
        self.index = index
        self.request = request
        self.weight_version = ""  # of the weights that make it, from when it enters the worker
        self.text = ""
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []  # for each token; if none was asked for, still for the next position
        self.budget: AnswerBudget | None = None  # for those, shared by the choices of a call
        self.outputs = 0
        self.delivered: Resumed | None = None  # what the client has had from a worker that was lost
        self.first_new_token = 0  # of the latest output, which need not have had one
        self.prompt = PromptReport()
        self.retractions = 0
        self.stopwatch = Stopwatch()
        self.finish: FinishReason | None = None
        self.matched: int | str | None = None  # the stop token or string
        self._keep_stop = options.keep_stop
        self._detokenizer = Detokenizer(tokenizer, options.skipped_tokens)
        self._stops = StopStrings(options.stop, keep_stop=options.keep_stop)

    @property
    def is_replaying(self) -> bool:
        """Whether the client has had the latest output already."""
        return self.delivered is not None and self.outputs <= self.delivered.outputs

    def with_replay(self, output: Output) -> list[Output]:
        """Before a resumed choice's first output come those that it repeats, so that all text state is as it was."""
        if self.delivered is None:
            return [output]
        if self.outputs:
            return [replace(output, prompt=self.prompt)]
        earlier, scores = self.request.earlier_output[:-1], list(output.prompt.logprobs)
        earlier_scores = [scores.pop() if self.request.logprobs else None for _ in earlier][::-1]
        output = replace(
            output, prompt=PromptReport(self.delivered.cached_tokens, self.delivered.transferred_tokens, scores)
        )
        replayed = zip(earlier, earlier_scores, strict=True)
        return [*(replace(output, token=token, logprobs=score, finish=None) for token, score in replayed), output]

    def push(self, output: Output) -> str:
        """Take the next output, and return the text that it adds."""
        self.prompt, self.retractions, self.finish = output.prompt, output.retractions, output.finish
        if not self.outputs:
            self.stopwatch.mark("first_output")
        self.outputs += 1
        self.first_new_token = len(self.tokens)
        if output.logprobs is not None:
            self.logprobs.append(output.logprobs)
        text = ""
        if output.token is not None:
            self.tokens.append(output.token)
            if output.token in self.request.stop_token_ids:
                self.matched = output.token
            if self.matched is None or self._keep_stop:
                text = self._detokenizer.push(output.token)
        if self.finish:
            text += self._detokenizer.flush()
        text = self._stops.push(text, may_stop=len(self.tokens) >= self.request.min_new_tokens)
        if self._stops.matched is not None:
            self.finish, self.matched = "stop", self._stops.matched
        elif self.finish:
            text += self._stops.flush()
        self.text += text
        return text

    def abort(self) -> str:
        return self.push(Output(self.request.id, None, None, "abort", self.prompt, self.retractions))

    def scored_tokens(self, first: int = 0) -> list[tuple[int, Logprobs]]:
        return list(zip(self.tokens[first:], self.logprobs[first:], strict=False))
