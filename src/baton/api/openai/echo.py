"""A prompt as a completion's `echo` repeats it, and where its tokens are in that text."""

import asyncio
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from baton.runtime.tasks import TimeSlice
from baton.text.stream import Detokenizer
from baton.text.tokenizer import Tokenizer


class EchoedPrompt(NamedTuple):
    text: str = ""
    offsets_chars: Sequence[int] = ()

    def token_texts(self, tokens: Sequence[int], tokenizer: Tokenizer) -> Iterator[str]:
        """Each token's span of the text. A normaliser or a dropped space can make it differ from the token's text.

        A token that the tokenizer added, or that has part of a character, keeps its own text.
        """
        spans = pairwise(chain(self.offsets_chars, [len(self.text)]))
        for token, (start, end) in zip(tokens, spans, strict=False):
            own = tokenizer.token_text(token)
            is_added = start == end and token in tokenizer.special_token_ids
            yield own if is_added or "\ufffd" in own else self.text[start:end]


async def echo_of_ids(tokens: list[int], tokenizer: Tokenizer, time_slice: TimeSlice) -> EchoedPrompt:
    detokenizer, offsets_chars, pieces = Detokenizer(tokenizer, starts_text=True), array("i"), []
    for token in tokens:
        offsets_chars.append(detokenizer.next_offset_chars(token))
        pieces.append(detokenizer.push(token))
        await time_slice.yield_if_spent()
    return EchoedPrompt("".join(pieces) + detokenizer.flush(), offsets_chars)


async def echo_of_text(text: str, tokenizer: Tokenizer, time_slice: TimeSlice) -> EchoedPrompt:
    offsets_chars, offset, covered_chars = array("i"), 0, 0
    for start, end in await asyncio.to_thread(tokenizer.token_spans, text):
        start = start if end else covered_chars  # a token that the tokenizer added
        while start > covered_chars and text[start - 1] == " ":  # some tokenizers trim spaces from a span
            start -= 1
        offset, covered_chars = max(offset, start), max(covered_chars, end)
        offsets_chars.append(offset)
        await time_slice.yield_if_spent()
    return EchoedPrompt(text, offsets_chars)
