"""A request's progress, as two counts: tokens known and tokens computed.

There are no phases. Chunked prefill, decode, a prefix cache hit and KV from a peer all just advance the second count.
"""

import struct
from array import array
from hashlib import blake2b

from baton.core.keys import PrefixContent
from baton.core.pages import Lease
from baton.core.request import DraftCounts, FinishReason, Output, PromptReport, Request
from baton.core.step import PENDING_MASK, ROTARY_AXES, LogprobOptions, Logprobs, SampleRow, Sampling, Tile

_SCORING = Sampling(temperature=0)


def draw(seed: int, choice: int, position: int) -> float:
    """A uniform number in [0, 1). It has no state, so any worker at any time draws the same."""
    digest = blake2b(struct.pack("<QQQ", seed % 2**64, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _text_positions(start: int, end: int, skipped: int) -> list[int]:
    return [position - skipped for position in range(start, end) for _ in range(ROTARY_AXES)]


class Sequence:
    def __init__(self, request: Request, *, first_token_only: bool = False, awaits_peer: bool = False) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)
        for token in request.earlier_output[:-1]:
            self._append(token)
        self.content = PrefixContent(request.namespace, self.tokens, request.images)
        self.given_length = len(self.tokens)  # the tokens to prefill: the prompt, and any earlier output
        self.final_length = len(request.prompt) + request.max_new_tokens
        if first_token_only:
            self.final_length = min(self.final_length, self.given_length + 1)
        self.first_token_only = first_token_only
        self.awaits_peer = awaits_peer  # the prompt's KV is to come from a prefill worker
        self.lease: Lease | None = None
        self.computed = 0  # tokens whose KV is in the pool
        self.planned = 0  # the same, once the steps in flight have ended
        self.retractions = 0
        self.draft_counts = DraftCounts()
        # A running sequence with a shared prefix, its lease, and the tokens that it must compute before this one
        # starts.
        self.waits_for: tuple[Sequence, Lease, int] | None = None
        self.overtaken = 0  # how many later arrivals were admitted while it waited
        self.is_late = False  # its first token is expected to miss the SLO, so other prompts go before it
        self.expected_cached_tokens: int | None = None
        self.streaming_since: tuple[float, int] | None = None  # the time, and its length then
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprobs] = []
        self.report: PromptReport | None = None

    @property
    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the cache: all but those whose logits are needed."""
        if self.awaits_peer:
            return len(self.tokens)
        unscored = self._unscored_positions()
        return (unscored.start if unscored else len(self.tokens)) - 1

    @property
    def resume_at(self) -> int | None:
        """Where this worker starts to compute, unless that is right after its cached prefix."""
        return len(self.tokens) if self.awaits_peer else None

    @property
    def will_grow(self) -> bool:
        """Whether a token that is not yet known will need KV. The very last token never does."""
        return len(self.tokens) + 1 < self.final_length

    @property
    def is_decoding(self) -> bool:
        """It has made a token here, and lacks the KV of no other."""
        return self.given_length < len(self.tokens) <= self.planned + 1

    @property
    def awaits_prefill(self) -> bool:
        """It has several tokens to compute here."""
        return not self.awaits_peer and (self.lease is None or len(self.tokens) - self.planned > 1)

    @property
    def is_streaming(self) -> bool:
        """Once the steps in flight have ended, its client will be waiting between two tokens."""
        is_past_prompt = self.planned >= max(self.given_length, len(self.tokens) - 1)
        return is_past_prompt and not self.awaits_peer and self.planned + 1 < self.final_length

    def awaits_grammar(self) -> bool:
        return self.request.constraint is not None and not self.request.constraint.poll()

    def prompt_digest(self) -> bytes:
        """Both sides of a handoff compare it, to catch a reused room or workers that tokenize differently."""
        others = repr((self.request.namespace, self.request.images))
        return blake2b(self.tokens.tobytes() + others.encode(), digest_size=16).digest()

    def embeddings(self, start: int, end: int) -> bytes:
        row_bytes = len(self.request.embeddings) // len(self.request.prompt)
        return self.request.embeddings[start * row_bytes : end * row_bytes]

    def tiles(self, start: int, end: int) -> tuple[Tile, ...]:
        return tuple(tile for tile in self.request.tiles if tile.start < end and start < tile.start + tile.token_count)

    def rotary_positions(self, start: int, end: int) -> list[int]:
        """M-RoPE: an image's tokens count rows and columns from its start, and text resumes after the larger."""
        if not (grids := [tile for tile in self.request.tiles if tile.columns]):
            return []
        positions: list[int] = []
        text_start = skipped = 0
        for tile in grids:
            positions += _text_positions(max(text_start, start), min(tile.start, end), skipped)
            first, text_start = tile.start - skipped, tile.start + tile.token_count
            for position in range(max(tile.start, start), min(text_start, end)):
                row, column = divmod(position - tile.start, tile.columns)
                positions += (first, first + row, first + column)
            skipped += tile.token_count - max(tile.columns, tile.token_count // tile.columns)
        return positions + _text_positions(max(text_start, start), end, skipped)

    def scoring_rows(self, start: int, end: int, first_row: int) -> list[SampleRow]:
        """The rows that give prompt logprobs, among those at positions [start, end)."""
        unscored = self._unscored_positions()
        options = self.request.logprobs or LogprobOptions()
        return [
            SampleRow(
                first_row + position - 1 - start,
                _SCORING,
                given_token=self.tokens[position],
                logprobs=options,
            )
            for position in range(max(start + 1, unscored.start), min(end + 1, unscored.stop))
        ]

    def next_sample_row(self, row: int, unknown: "array[int]") -> SampleRow:
        """The row that samples the token after the known ones and `unknown`, which is a pending token or drafts."""
        request, position = self.request, len(self.tokens) + len(unknown)
        history = self.tokens + unknown if request.sampling.has_penalties else array("i")
        allowed = None
        if (constraint := request.constraint) and not unknown:
            allowed = constraint.allowed()
        elif constraint:
            allowed = PENDING_MASK if unknown[0] < 0 else constraint.lookahead()[len(unknown) - 1].allowed
        return SampleRow(
            row,
            request.sampling,
            draw=draw(request.seed, request.choice, position) if request.sampling.temperature else 0.0,
            history=history,
            prompt_length=len(request.prompt),
            banned=tuple(request.stop_token_ids) if position < len(request.prompt) + request.min_new_tokens else (),
            allowed=allowed,
            given_token=request.earlier_output[-1]
            if request.earlier_output and position == self.given_length
            else None,
            logprobs=request.logprobs,
        )

    def accept(self, token: int | None, logprobs: Logprobs | None) -> Output:
        """Take the next token, from a step or from a peer."""
        if self.report is None:
            self.report = PromptReport(self.cached_tokens, 0, self.prompt_logprobs)
        if token is None or len(self.tokens) == self.final_length:
            return Output(self.request.id, None, logprobs, "length", self.report, self.retractions)
        finish: FinishReason | None = None
        self._append(token)
        if token in self.request.stop_token_ids:
            finish = "stop"
        elif len(self.tokens) == self.final_length:
            finish = "length"
        return Output(self.request.id, token, logprobs, finish, self.report, self.retractions, self.draft_counts)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if self.request.constraint:
            self.request.constraint.advance(token)

    def _unscored_positions(self) -> range:
        request = self.request
        if self.report is not None or (request.score_from is None and request.logprobs is None):
            return range(0)
        return range((request.score_from or len(request.prompt)) + len(self.prompt_logprobs), self.given_length)
