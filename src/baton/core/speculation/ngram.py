"""N-gram drafting (prompt lookup): the draft is what followed a sequence's last tokens where they stood before."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence as Tokens

from baton.core.request import Namespace
from baton.core.sequence import Sequence
from baton.core.speculation.drafts import NO_DRAFTS, Acceptance, Drafts

# Matches are classed by length. Each class has its own acceptance, which starts at these guesses.
_MATCH_LENGTHS = (1, 2, 3, 4, 8, 16)
_FIRST_GUESSES = (0.15, 0.3, 0.45, 0.6, 0.8, 0.9)
_SEQUENCE_MEMORY = 24
_TOKEN_BYTES = array("i").itemsize
_SEARCHED_TOKENS = 2**15  # of a sequence's end; a search takes time linear in this
_KEY_TOKENS = 4
_REMEMBERED_TOKENS = 2**15  # in each of two generations


class EarlierAnswers:
    """Recent answers, by each run of tokens in them. Keys have the namespace, or timing would leak others' answers."""

    def __init__(self) -> None:
        self._generations: list[dict[tuple[Namespace, bytes], tuple[Tokens[int], int]]] = [{}, {}]

    def add(self, sequence: Sequence) -> None:
        start = max(len(sequence.request.prompt) - _KEY_TOKENS, len(sequence.tokens) - _REMEMBERED_TOKENS // 8, 0)
        tokens, namespace = sequence.tokens[start:], sequence.request.namespace
        if len(self._generations[0]) >= _REMEMBERED_TOKENS:
            self._generations = [{}, self._generations[0]]
        for end in range(_KEY_TOKENS, len(tokens)):
            self._generations[0][namespace, tokens[end - _KEY_TOKENS : end].tobytes()] = tokens, end

    def find(self, sequence: Sequence) -> tuple[Tokens[int], int] | None:
        key = sequence.request.namespace, sequence.tokens[-_KEY_TOKENS:].tobytes()
        return self._generations[0].get(key) or self._generations[1].get(key)

    def clear(self) -> None:
        self._generations = [{}, {}]


class NgramDrafter:
    """One sequence's. It follows a match token by token, and so learns its acceptance even when no draft is checked."""

    def __init__(self, sequence: Sequence, earlier: EarlierAnswers) -> None:
        self._sequence = sequence
        self._earlier = earlier
        self._prediction = array("i", sequence.request.prediction[:_SEARCHED_TOKENS])
        self._acceptance = [Acceptance(guess, _SEQUENCE_MEMORY) for guess in _FIRST_GUESSES]
        # The match: `_source[_position]` is the guess for the token after the sequence's first `_known` tokens.
        self._source: Tokens[int] = self._prediction
        self._position = 0
        self._length = _KEY_TOKENS if self._prediction else 0  # an answer is expected to begin as predicted
        self._known = len(sequence.request.prompt)

    def propose(self, most: int, least_chance: float) -> Drafts:
        self._follow()
        if not self._length:
            return NO_DRAFTS
        drafts, source, chance = Drafts([], []), self._source, 1.0
        for position in range(self._position, self._position + most):
            chance *= self._acceptance_at(self._length + len(drafts.tokens)).rate
            if chance < least_chance or (position >= len(source) and source is not self._sequence.tokens):
                break
            drafts.tokens.append(source[position] if position < len(source) else drafts.tokens[position - len(source)])
            drafts.chances.append(chance)
        return drafts

    def _follow(self) -> None:
        tokens = self._sequence.tokens
        if self._known == len(tokens):
            return
        for index in range(self._known, len(tokens)):
            if not self._length or self._position >= len(self._source):
                self._length = 0
                break
            is_hit = self._source[self._position] == tokens[index]
            self._acceptance_at(self._length).record(is_hit)
            self._position, self._length = self._position + 1, (self._length + 1) * is_hit
        self._known = len(tokens)
        if self._length < _KEY_TOKENS * 2 or self._position >= len(self._source):
            self._search()

    def _search(self) -> None:
        """Takes the longest match. Among equals, the present one stays."""
        tokens = self._sequence.tokens
        if self._position >= len(self._source):
            self._length = 0
        first = max(len(tokens) - _SEARCHED_TOKENS, 0)
        for source, start, end in ((self._prediction, 0, len(self._prediction)), (tokens, first, len(tokens))):
            text = source[start : end - 1].tobytes()  # a match needs a token after it
            while text and self._length < min(_MATCH_LENGTHS[-1], len(tokens)):
                ending = tokens[-self._length - 1 :].tobytes()
                if (offset := _rfind_aligned(text, ending)) < 0:
                    break
                self._take_if_longer(source, start + (offset + len(ending)) // _TOKEN_BYTES)
        if found := self._earlier.find(self._sequence):
            self._take_if_longer(*found)

    def _take_if_longer(self, source: Tokens[int], position: int) -> None:
        tokens, length = self._sequence.tokens, 0
        most = min(_MATCH_LENGTHS[-1], position, len(tokens))
        while length < most and source[position - 1 - length] == tokens[-1 - length]:
            length += 1
        if length > self._length:
            self._source, self._position, self._length = source, position, length

    def _acceptance_at(self, match_length: int) -> Acceptance:
        return self._acceptance[bisect_right(_MATCH_LENGTHS, match_length) - 1]


def _rfind_aligned(text: bytes, ending: bytes) -> int:
    offset = text.rfind(ending)
    while offset > 0 and offset % _TOKEN_BYTES:
        offset = text.rfind(ending, 0, offset + len(ending) - 1)
    return offset
