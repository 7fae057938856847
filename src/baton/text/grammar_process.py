"""The subprocesses that run llguidance under CPU and memory limits, and their messages.

llguidance cannot be interrupted, and its own limits leave gaps: a grammar of 500 characters can take gigabytes for
one mask, at any point of an answer. It also holds the GIL for a second while it indexes a large vocabulary.
"""

import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial

from llguidance import LLMatcher, LLTokenizer, gbnf_to_lark
from msgspec import Struct, msgpack

from baton import limits
from baton.runtime.fork_server import ParentConnection, limit_cpu_time, serve_forks
from baton.text.tokenizer_process import json_of

_KEPT_GRAMMARS = 32
_MAX_REASON_CHARS = 500
# A grammar counts as slow once its masks' accumulated time above the usual exceeds this.
_USUAL_MASK_S, _MOST_EXCESS_S = 0.005, 0.05
_LOOKAHEAD_S = 0.003  # a step waits for this


class GrammarSetup(Struct):
    tokenizer_files: bytes  # from `tokenizer_process.pack`
    vocab_size: int
    stop_token_ids: list[int]


class VocabularyInfo(Struct):
    special_token_ids: frozenset[int] = frozenset()
    error: str = ""


class GrammarSource(Struct, frozen=True):
    id: int  # unique, so that requests never share a compiled grammar
    lark: str
    ebnf_rules: tuple[tuple[str, str], ...]  # (name, text) pairs, not yet converted to Lark


class GrammarBudget(Struct, frozen=True):
    start_s: float  # CPU time to compile a grammar and replay the tokens so far
    mask_s: float
    keeps_slow_grammars: bool = True


class Advance(Struct, array_like=True):
    sequence: int
    tokens: list[int]
    source: GrammarSource | None  # if the process does not know the sequence
    drafts: list[int] = []
    most_lookahead: int = 0


class AdvanceBatch(Struct, array_like=True):
    dropped_sequences: list[int]
    advances: list[Advance]


class NextMask(Struct, array_like=True):
    """The reply to an `Advance`. None is sent instead if the grammar is too slow for this process."""

    mask: bytes = b""  # empty if it has not changed
    is_complete: bool = False
    error: str = ""
    lookahead: list[tuple[int, bytes, bool]] = []  # as `MaskedDraft`, with a mask empty if it equals the one before


def load_vocabulary(setup: GrammarSetup) -> LLTokenizer:
    return LLTokenizer(json_of(setup.tokenizer_files), setup.vocab_size, setup.stop_token_ids or None)


def special_token_ids(vocabulary: LLTokenizer) -> frozenset[int]:
    return frozenset(filter(vocabulary.is_special_token, range(vocabulary.vocab_size)))


def compile_source(vocabulary: LLTokenizer, source: GrammarSource) -> LLMatcher:
    try:
        rules = [f"{name}: %lark {{\n{gbnf_to_lark.any_to_lark(text)}\n}}" for name, text in source.ebnf_rules]
    except Exception as error:  # the converter raises no narrower type
        raise ValueError(str(error) or type(error).__name__) from None
    return LLMatcher(vocabulary, "\n".join([source.lark, *rules]), log_level=0)


@dataclass
class _CompiledGrammar:
    start: LLMatcher
    first_mask: bytes
    excess_s: float = 0.0


class _MatcherState:
    def __init__(self, grammar: _CompiledGrammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.start.deep_copy()
        self._mask = b""
        self._tokens: list[int] = []
        self._can_roll_back = True

    def advance(self, tokens: list[int], budget: GrammarBudget) -> NextMask | None:
        grammar, matcher = self._grammar, self._matcher
        if not tokens:
            return self._reply(self._mask or grammar.first_mask, matcher.is_stopped() and bool(self._tokens))
        self._tokens += tokens
        if grammar.excess_s > _MOST_EXCESS_S and not budget.keeps_slow_grammars:
            return None
        for token in tokens[:-1]:
            matcher.consume_token(token)
        limit_cpu_time(budget.mask_s)
        started_s = time.thread_time()
        matcher.consume_token(tokens[-1])
        is_complete = matcher.is_stopped()
        mask = matcher.compute_bitmask()
        grammar.excess_s = max(grammar.excess_s + time.thread_time() - started_s - _USUAL_MASK_S, 0)
        return self._reply(mask, is_complete)

    def look_ahead(self, drafts: list[int], most: int, stop_tokens: Collection[int]) -> list[tuple[int, bytes, bool]]:
        """Follows the tokens that the grammar forces, and the drafts while it allows them. Leaves no trace."""
        matcher, mask, consumed = self._matcher, self._mask, 0
        found: list[tuple[int, bytes, bool]] = []
        deadline_s = time.thread_time() + _LOOKAHEAD_S
        while self._can_roll_back and consumed < most and time.thread_time() < deadline_s:
            allowed = int.from_bytes(mask, "little")
            is_forced = allowed.bit_count() == 1
            token = allowed.bit_length() - 1 if is_forced else drafts[consumed] if consumed < len(drafts) else None
            if token is None or token in stop_tokens or not allowed >> token & 1:
                break
            if drafts[consumed : consumed + 1] != [token]:
                drafts = []
            consumed += 1
            if not matcher.consume_token(token) or matcher.is_stopped():
                break
            earlier, mask = mask, matcher.compute_bitmask()
            if matcher.is_error():
                break
            found.append((token, b"" if mask == earlier else mask, is_forced))
        if consumed and (matcher.is_error() or not matcher.rollback(consumed)):  # some Lark grammars cannot
            self._can_roll_back, self._matcher = False, self._grammar.start.deep_copy()
            self._matcher.consume_tokens(self._tokens)
        return found

    def _reply(self, mask: bytes, is_complete: bool) -> NextMask:
        earlier, self._mask = self._mask, mask
        return NextMask(b"" if mask == earlier else mask, is_complete, _shortened(self._matcher.get_error()))


def _serve_masks(vocabulary: LLTokenizer, parent: ParentConnection) -> None:
    @lru_cache(_KEPT_GRAMMARS)
    def compiled(source: GrammarSource) -> _CompiledGrammar:
        matcher = compile_source(vocabulary, source)
        return _CompiledGrammar(matcher, matcher.compute_bitmask())

    budget, decoder = msgpack.decode(parent.receive(), type=GrammarBudget), msgpack.Decoder(AdvanceBatch)
    sequences: dict[int, _MatcherState] = {}
    stop_tokens = frozenset(vocabulary.eos_tokens)
    while True:
        batch = decoder.decode(parent.receive())
        for number in batch.dropped_sequences:
            sequences.pop(number, None)
        for each in batch.advances:
            try:
                if each.source:
                    limit_cpu_time(budget.start_s)
                    sequences[each.sequence] = _MatcherState(compiled(each.source))
                next_mask = sequences[each.sequence].advance(each.tokens, budget)
                if next_mask and not (next_mask.is_complete or next_mask.error):
                    state = sequences[each.sequence]
                    next_mask.lookahead = state.look_ahead(each.drafts, each.most_lookahead, stop_tokens)
            except ValueError as error:
                next_mask = NextMask(error=_shortened(str(error)))
            # one reply each, so the worker can tell which grammar killed the process
            parent.send(msgpack.encode(next_mask))
        limit_cpu_time(0)


def _shortened(reason: str) -> str:
    """Without llguidance's state. An error in a schema also loses its quote of the grammar, which no caller wrote."""
    if schema_error := re.search("failed to compile JSON schema: (.*)", reason):
        reason = schema_error[1]
    return " ".join(reason.partition("<state>")[0].split())[:_MAX_REASON_CHARS]


def _load(setup: bytes) -> tuple[bytes, Callable[[ParentConnection], None]]:
    try:
        vocabulary = load_vocabulary(msgpack.decode(setup, type=GrammarSetup))
    except ValueError as error:
        return msgpack.encode(VocabularyInfo(error=str(error))), lambda parent: None
    return msgpack.encode(VocabularyInfo(special_token_ids(vocabulary))), partial(_serve_masks, vocabulary)


if __name__ == "__main__":
    serve_forks(_load, limits.MAX_GRAMMAR_MEMORY_BYTES)
