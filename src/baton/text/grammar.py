"""Structured output. Every kind of constraint is written as a Lark grammar, which llguidance turns into masks."""

import json
import threading
from typing import Any

import llguidance
from llguidance import gbnf_to_lark

from baton.errors import RequestError
from baton.text.tokenizer import Tokenizer

ANY_TEXT = r"/(.|\n)*/"
# With free white space a small model may write nothing else until its token limit.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_REASON_CHARS = 500


def json_expression(schema: dict[str, Any]) -> str:
    own_style = schema.get("x-guidance")
    style = _JSON_STYLE | (own_style if isinstance(own_style, dict) else {})
    return f"%json {json.dumps({**schema, 'x-guidance': style})}"


def regex_expression(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def ebnf_expression(source: str) -> str:
    """GBNF, as llama.cpp and SGLang take it, or Lark."""
    try:
        return f"%lark {{\n{gbnf_to_lark.any_to_lark(source)}\n}}"
    except Exception as error:  # the converter raises no narrower type
        raise _invalid("ebnf", str(error)) from None


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, field: str) -> None:
        self._matcher = matcher
        self._field = field
        self._mask: bytes | None = None

    def copy(self) -> "Matcher":
        twin = Matcher(self._matcher.deep_copy(), self._field)
        twin._mask = self._mask
        return twin

    def allowed(self) -> bytes:
        if self._mask is None:
            self._mask = self._matcher.compute_bitmask()
        return self._mask

    def advance(self, token: int) -> bool:
        self._mask = None
        self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    def check(self) -> None:
        """A grammar that proves too complex stops its sequence, which must not pass for a complete answer."""
        if self._matcher.is_error():
            raise _invalid(self._field, self._matcher.get_error())


class GrammarCompiler:
    """Call it away from the event loop. Compiling leaves the GIL free; loading the vocabulary, once, does not."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_token_ids = stop_token_ids
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None

    def compile(self, lark: str, field: str) -> Matcher:
        matcher = Matcher(llguidance.LLMatcher(self._load_vocabulary(), lark, log_level=0), field)
        matcher.allowed()  # the first mask is the dearest
        matcher.check()
        return matcher

    def special_token(self, marker: str) -> str | None:
        """The expression for a marker that the model writes as a special token, which no text would match."""
        token = self._tokenizer.token_id(marker)
        return f"<[{token}]>" if token is not None and self._load_vocabulary().is_special_token(token) else None

    def _load_vocabulary(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                source, stops = self._tokenizer.path.read_text("utf-8-sig"), sorted(self._stop_token_ids) or None
                # Gemma 3's tokenizer has a token that its small models lack. Samplers read no bit beyond their own.
                size = max(self._vocab_size, self._tokenizer.vocab_size)
                try:
                    self._vocabulary = llguidance.LLTokenizer(source, size, stops)
                except ValueError as error:
                    raise RequestError(f"this model's tokenizer does not work with grammars: {error}") from None
            return self._vocabulary


class Lark:
    """A grammar being put together from expressions."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._rules: list[str] = []

    def rule(self, expression: str, attribute: str = "") -> str:
        name = f"part{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name

    def marker(self, text: str) -> str:
        return self._compiler.special_token(text) or (json.dumps(text) if text else "")

    def text_up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        if token := self._compiler.special_token(marker):
            return f"{ANY_TEXT} {token}"
        return self.rule(f"{ANY_TEXT} {json.dumps(marker)}", "[lazy]")

    def compile(self, start: str, field: str) -> Matcher:
        return self._compiler.compile("\n".join([f"start: {start}", *self._rules]), field)


def _invalid(field: str, reason: str) -> RequestError:
    reason = " ".join(reason.split())[:_MAX_REASON_CHARS]
    return RequestError(f"{field} is not a grammar that can be followed: {reason}", field=field)
