"""Structured output (guided decoding). Each constraint becomes a Lark grammar, and llguidance computes token masks."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import count, groupby
from typing import Any, NamedTuple

import llguidance
from msgspec import msgpack

from baton import limits
from baton.core.request import MaskedDraft
from baton.errors import RequestError
from baton.runtime.fork_server import ForkServer
from baton.text import grammar_process, tokenizer_process
from baton.text.grammar_process import GrammarBudget, GrammarSetup, GrammarSource, NextMask, VocabularyInfo
from baton.text.grammar_queue import GrammarQueue, GrammarSequence, Outcome
from baton.text.json_schema import Schema, Unenforceable, enforceable
from baton.text.tokenizer import Tokenizer

ANY_TEXT = r"/(.|\n)*/"
# With free white space a small model may write nothing else until its token limit.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REGEX_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
_FAST_BUDGET_S = 0.1
_FAST_MASK_S = 0.02  # from asking for a mask to having it
_MAX_BUILD_S = 2.0
_SOURCE_IDS = count()
_MAX_SOURCE_CHARS = 16 * limits.MAX_GRAMMAR_CHARS


def json_expression(schema: Schema, root: Schema | None = None, whitespace_pattern: str | None = None) -> str:
    """`root` is the schema that this one is a part of, if any."""
    style: dict[str, Any] = _JSON_STYLE
    if whitespace_pattern is not None:
        style = {"whitespace_flexible": False, "whitespace_pattern": whitespace_pattern or None}
    if isinstance(own_style := schema.get("x-guidance"), dict):
        style = style | own_style
    return f"%json {json.dumps({**enforceable(schema, root), 'x-guidance': style})}"


def regex_expression(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def choice_expression(choices: Iterable[str]) -> str:
    """One regex, since llguidance limits a rule to 2,000 alternatives."""
    return f"/({'|'.join(choice.translate(_REGEX_ESCAPES) for choice in choices)})/"


class Lark:
    """A grammar being put together from expressions."""

    def __init__(self, tokenizer: Tokenizer, special_token_ids: frozenset[int], stop_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._special_token_ids = special_token_ids
        self._stop_token_ids = stop_token_ids
        self._numbers = count()
        self._names: dict[tuple[str, str], str] = {}  # equal expressions share a name
        self._pieces: dict[str, list[str | int]] = {}
        self._lines: list[str] = []
        self._chars = 0
        self._deadline_s: float | None = None
        self._ebnf_rules: list[tuple[str, str]] = []

    def rule(self, expression: str, attribute: str = "") -> str:
        if (expression, attribute) not in self._names:
            name = self._names[expression, attribute] = self.new_rule_name()
            self.define(name + attribute, expression)
        return self._names[expression, attribute]

    def terminal(self, expression: str) -> str:
        """One lexeme, made of strings and regexes."""
        if (expression, "terminal") not in self._names:
            name = self._names[expression, "terminal"] = self.new_rule_name().upper()
            self.define(name, expression)
        return self._names[expression, "terminal"]

    def check_time(self) -> None:
        """Call it while following references, since a short schema can stand for an exponential number of choices."""
        self._deadline_s = self._deadline_s or time.thread_time() + _MAX_BUILD_S
        if time.thread_time() > self._deadline_s:
            raise Unenforceable("it is too intricate to be enforced")

    def new_rule_name(self) -> str:
        return f"part{next(self._numbers)}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")
        self._chars += len(expression)
        if self._chars > _MAX_SOURCE_CHARS:  # shared parts of a schema may be written out many times
            raise Unenforceable("it is too large to be enforced")

    def ebnf_rule(self, text: str) -> str:
        """GBNF, as llama.cpp and SGLang take it, or Lark."""
        name = f"ebnf{len(self._ebnf_rules)}"
        self._ebnf_rules.append((name, text))
        return name

    def split_at_special_tokens(self, text: str) -> list[str | int]:
        if text not in self._pieces:
            pieces: list[str | int] = []
            rest = text
            for token in self._tokenizer.backend.encode(text, add_special_tokens=False).ids:
                spelling = self._tokenizer.backend.id_to_token(token) or ""
                if token in self._special_token_ids and spelling in rest:
                    before, _, rest = rest.partition(spelling)
                    pieces += [before, token]
            self._pieces[text] = [piece for piece in (*pieces, rest) if piece != ""]
        return self._pieces[text]

    def special_tokens_except(self, excluded: Iterable[int]) -> str:
        """An expression for the other special tokens, apart from those that end an answer. Empty if there are none."""
        return _token_ranges(self._special_token_ids, self._stop_token_ids.union(excluded))

    def source(self, start: str) -> GrammarSource:
        return GrammarSource(next(_SOURCE_IDS), "\n".join([f"start: {start}", *self._lines]), tuple(self._ebnf_rules))


@lru_cache(16)
def _token_ranges(tokens: frozenset[int], excluded: frozenset[int]) -> str:
    runs = [list(run) for _, run in groupby(enumerate(sorted(tokens - excluded)), lambda pair: pair[1] - pair[0])]
    return f"<[{','.join(f'{run[0][1]}-{run[-1][1]}' for run in runs)}]>" if runs else ""


class _Grammar(NamedTuple):
    source: GrammarSource
    field: str
    first_mask: bytes
    queues: list[GrammarQueue]  # the queues whose budget this grammar has not exceeded, fastest first


class Matcher:
    """One sequence's state in a grammar. A subprocess computes its token masks asynchronously."""

    def __init__(self, grammar: _Grammar) -> None:
        self._grammar = grammar
        self._tokens: list[int] = []
        self._mask = grammar.first_mask
        self._is_current = True
        self._is_pending = False
        self._has_retried = False
        self._held: tuple[GrammarQueue, GrammarSequence] | None = None
        self._error: RequestError | None = None
        self._proposal: tuple[list[int], int] = [], 0
        self._lookahead: list[MaskedDraft] = []
        self._asked_s = 0.0
        self.is_complete = self.is_fast = False

    def copy(self) -> "Matcher":
        """A new matcher at the start of the same grammar."""
        return Matcher(self._grammar)

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._is_current = self._error is not None
        self._proposal, self._lookahead = ([], 0), []

    def propose(self, drafts: list[int], most: int) -> None:
        if not (self._is_pending or self.is_complete):
            self._proposal, self._is_current = (drafts, most), False

    def lookahead(self) -> list[MaskedDraft]:
        return self._lookahead

    def poll(self) -> bool:
        """Requests the next mask if needed, and returns whether it is ready."""
        if not (self._is_current or self._is_pending):
            if self._held is None:
                self._held = (
                    self._grammar.queues[0],
                    GrammarSequence(self._grammar.source, self._tokens, self._on_outcome),
                )
            queue, sequence = self._held
            # Only on the first of two queues, so that a draft's costly mask can never fail a request.
            sequence.drafts, sequence.most_lookahead = self._proposal if self._grammar.queues[1:] else ([], 0)
            queue.submit(sequence)
            self._is_pending, self._asked_s = True, time.monotonic()
        return self._is_current

    def allowed(self) -> bytes:
        return self._mask

    def release(self) -> None:
        if self._held:
            queue, sequence = self._held
            queue.drop(sequence)
        self._held, self._is_pending, self.is_fast = None, False, False

    def check(self) -> None:
        """Raises if the grammar failed midway, so that a truncated answer is not reported as complete."""
        if self._error:
            raise self._error

    def _on_outcome(self, outcome: Outcome) -> None:
        assert self._held is not None
        field, queues, queue = self._grammar.field, self._grammar.queues, self._held[0]
        if outcome is None and (queue is not queues[-1] or not self._has_retried):
            self._has_retried = queue is queues[-1]  # one retry, in case the process was killed from outside
            del queues[:-1]
            self.release()
            self.poll()
            return
        self._is_current, self._is_pending = True, False
        self.is_fast = queue is not queues[-1] and time.monotonic() - self._asked_s < _FAST_MASK_S
        self._error = _error_in(outcome, field, f"{limits.MAX_MASK_SECONDS} s for one token")
        self.is_complete = self._error is not None
        if isinstance(outcome, NextMask):
            self._mask = outcome.mask or self._mask
            self.is_complete |= outcome.is_complete
            self._lookahead, mask = [], self._mask
            for token, changed, is_forced in outcome.lookahead:
                self._lookahead.append(MaskedDraft(token, mask := changed or mask, is_forced))


class GrammarCompiler:
    """Compiles grammars into matchers.

    Compiling and masking each have one process for fast grammars and one for slow ones, so neither a new grammar nor a
    slow one delays other requests.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, stop_token_ids: frozenset[int], on_masks: Callable[[], None]
    ) -> None:
        """`on_masks` is called whenever matchers may have become ready."""

        def setup() -> bytes:
            # Gemma 3's tokenizer has a token that its small models lack. Samplers read no bit beyond their own.
            size = max(vocab_size, tokenizer.vocab_size)
            return msgpack.encode(GrammarSetup(tokenizer_process.pack(tokenizer.files), size, sorted(stop_token_ids)))

        def queue(budget: GrammarBudget, batch_size: int | None = 1) -> GrammarQueue:
            return GrammarQueue(self._server, budget, on_masks, batch_size=batch_size)

        self._tokenizer = tokenizer
        self._stop_token_ids = stop_token_ids
        self._server = ForkServer(grammar_process.__name__, setup)
        self._vocabulary_info: VocabularyInfo | None = None
        self._compile_queues = [
            queue(GrammarBudget(start_s, start_s)) for start_s in (_FAST_BUDGET_S, limits.MAX_GRAMMAR_SECONDS)
        ]
        # These budgets are larger, so that a grammar that compiled above also compiles here.
        self._mask_queues = [
            queue(GrammarBudget(3 * _FAST_BUDGET_S, _FAST_BUDGET_S, keeps_slow_grammars=False), batch_size=None),
            queue(GrammarBudget(2 * limits.MAX_GRAMMAR_SECONDS, limits.MAX_MASK_SECONDS)),
        ]

    async def vocabulary_info(self) -> VocabularyInfo:
        if self._vocabulary_info is None:
            self._vocabulary_info = msgpack.decode(await self._server.setup_reply(), type=VocabularyInfo)
        return self._vocabulary_info

    async def compile(self, expression: Callable[[Lark], str], field: str) -> Matcher:
        if (vocabulary := await self.vocabulary_info()).error:
            raise RequestError(f"this model's tokenizer does not work with grammars: {vocabulary.error}")
        lark = Lark(self._tokenizer, vocabulary.special_token_ids, self._stop_token_ids)
        mask_queues = self._mask_queues[:]  # a copy, since a matcher removes those that its grammar is too slow for
        try:
            source = lark.source(await asyncio.to_thread(expression, lark))  # a large schema takes a while to rewrite
        except Unenforceable as reason:
            raise RequestError(f"{field} has a schema that cannot be followed: {reason}", field=field) from None
        except RecursionError:
            raise RequestError(f"{field} has a schema that is nested too deeply", field=field) from None
        if (outcome := await _compile_on(self._compile_queues[0], source)) is None:
            outcome, mask_queues = await _compile_on(self._compile_queues[1], source), mask_queues[1:]
        if error := _error_in(outcome, field, f"{limits.MAX_GRAMMAR_SECONDS} s to compile"):
            raise error
        assert isinstance(outcome, NextMask)
        if mask_queues == self._mask_queues:  # compile during prefill, so that no decode step waits for it
            mask_queues[0].precompile(source)
        return Matcher(_Grammar(source, field, outcome.mask, mask_queues))

    def close(self) -> None:
        self._server.close()
        for queue in self._compile_queues + self._mask_queues:
            queue.close()


async def _compile_on(queue: GrammarQueue, source: GrammarSource) -> Outcome:
    """Compiles a grammar, and computes its first mask."""
    outcomes: asyncio.Queue[Outcome] = asyncio.Queue()
    sequence = GrammarSequence(source, [], outcomes.put_nowait)
    queue.submit(sequence)
    try:
        return await asyncio.wait_for(outcomes.get(), limits.MAX_GRAMMAR_WAIT_SECONDS)
    except TimeoutError:
        if queue.is_waiting(sequence):
            return RequestError("too many slow grammars are waiting to be compiled", status=503)
        return await outcomes.get()
    finally:
        queue.drop(sequence)


def _error_in(outcome: Outcome, field: str, time_limit: str) -> RequestError | None:
    if outcome is None:
        memory_limit = f"{limits.MAX_GRAMMAR_MEMORY_BYTES >> 20} MiB of memory"
        return RequestError(f"{field} takes more than the limit of {time_limit}, or of {memory_limit}", field=field)
    if isinstance(outcome, RequestError):
        return outcome
    if outcome.error:
        return RequestError(f"{field} is not a grammar that can be followed: {outcome.error}", field=field)
    return None
