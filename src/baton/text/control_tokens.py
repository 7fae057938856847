"""Prevents control-token injection: a caller's text never becomes a special token, or a role or section marker.

Only trusted text makes control tokens: the template's own, Baton's, and an assistant's earlier answers. In trusted
text, a random tag is appended to each control token before the template runs. The tags are then removed from the
rendered prompt, and their positions are the only places where a control token may stand. A caller's text is never
edited, so this also covers tokens that the template joins from pieces, and look-alikes that the normalizer folds.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import tokenizers

from baton.text.tokenizer import Tokenizer
from baton.text.tokenizer_classes import TOKEN_FLAGS


def new_tag() -> str:
    """Text that no caller can guess. Yi syllables pass unchanged through `repr`, changes of case and normalizers."""
    return "".join(chr(0xA000 + secrets.randbelow(1024)) for _ in range(10))


TOKEN_TAG = new_tag()  # follows a control token
HEAD_TAG = new_tag()  # follows the start of one that the template puts together, as in `'<|' + role + '|>'`

_TAG = re.compile(f"({TOKEN_TAG}|{HEAD_TAG})")
# Families that do not flag their control tokens as special still spell them in these ways.
_USUAL_SPELLING = re.compile(
    r"<[|\uff5c].+[|\uff5c]>|</?(think|tools|tool_\w+|image|(start|end)_of_\w+)>"
    r"|\[/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_\w+|ARGS|THINK)\]"
)
# Such as `<turn>` or `USER:`. Words and blanks are ordinary tokens, even if a template has them.
_MARKUP = re.compile(r"(?=.*[^\W\d_])([^\w\s].*[^\w\s]|.*:)")
_ROLES = ("system", "user", "assistant", "tool")
_SEARCH_CHARS = 2**16  # a search holds the GIL


class TokenSpan(NamedTuple):
    start: int
    end: int
    token: int


class RenderedPrompt(NamedTuple):
    text: str
    places: list[TokenSpan]  # of the control tokens from trusted text, in order


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, literals: set[str]) -> None:
        """`literals` are the strings in the model's chat templates."""
        self._tokenizer = tokenizer
        self._added = tokenizer.backend.get_added_tokens_decoder()
        declared = {*tokenizer.special_tokens.values(), *(tokenizer.files.settings.get("chat_control_tokens") or ())}
        in_template = "\0".join(literals)
        joiner = _Joiner(literals, max((len(added.content) for added in self._added.values()), default=0))
        self._ids: dict[str, int] = {}
        self._joined: set[tuple[str, str]] = set()  # each with the head that the template writes
        for token, added in self._added.items():
            spelling = added.content
            if len(spelling) < 2 or spelling.isspace():  # there is no other way to write it as text
                continue
            is_markup = _MARKUP.fullmatch(spelling.strip())
            heads = list(joiner.heads(spelling)) if is_markup else []
            is_written = heads or (is_markup and spelling in in_template)
            if added.special or spelling in declared or is_written or _USUAL_SPELLING.fullmatch(spelling):
                self._ids[spelling] = token
                self._joined |= {(head, spelling) for head in heads}
        self._tokens = frozenset(self._ids.values())
        self._lengths = sorted(set(map(len, self._ids)), reverse=True)
        self._heads = tuple({head for head, _ in self._joined})
        self._pattern = re.compile(_trie_pattern(sorted(self._ids)) if self._ids else "(?!)")
        self._match_anywhere = all(self._matches_anywhere(self._added[token]) for token in self._tokens)

    def trusted_pieces(self, text: str, untrusted: str = "") -> Iterator[str]:
        """Yields the text with a tag after each control token except `untrusted`, in pieces that are quick to make."""
        start, longest = 0, max(self._lengths, default=0)
        while start < len(text):
            limit = start + _SEARCH_CHARS
            match = self._pattern.search(text, start, limit + longest)
            if match and match.start() < limit:
                yield text[start : match.end()] + ("" if match[0] == untrusted else TOKEN_TAG)
                start = match.end()
            else:
                yield text[start:limit]
                start = limit

    def trust(self, text: str) -> str:
        return "".join(self.trusted_pieces(text))

    def trust_literal(self, literal: str) -> str:
        tagged = self.trust(literal)
        return tagged + HEAD_TAG if tagged.endswith(self._heads) else tagged

    def untag(self, tagged: str) -> RenderedPrompt:
        pieces = _TAG.split(tagged)
        text, end = "".join(pieces[::2]), 0
        places: list[TokenSpan] = []
        for piece, tag in zip(pieces[::2], pieces[1::2], strict=False):
            end += len(piece)
            if tag == TOKEN_TAG:
                spellings = (piece[-length:] for length in self._lengths)
                found = ((end - len(each), each) for each in spellings if each in self._ids)
            else:
                starts = ((end - len(head), each) for head, each in self._joined if piece.endswith(head))
                found = ((start, each) for start, each in starts if text.startswith(each, start))
            if first := next(found, None):
                start, spelling = first
                places.append(TokenSpan(start, start + len(spelling), self._ids[spelling]))
        return RenderedPrompt(text, places)

    def are_all_trusted(self, prompt: RenderedPrompt, tokens: list[int]) -> bool:
        """True if `tokens`, the prompt's ordinary encoding, certainly has no control token from a caller."""
        found = [token for token in tokens if token in self._tokens]
        return not found or (self._match_anywhere and found == [place.token for place in prompt.places])

    def encode(self, prompt: RenderedPrompt) -> list[int]:
        """Encodes control tokens only at their trusted positions, and as plain text elsewhere."""
        ends = [0, *self._matched_ends(prompt), len(prompt.text)]
        tagged_tokenizer, true_ids = self._tagged_tokenizer
        text = TOKEN_TAG.join(prompt.text[start:end] for start, end in pairwise(ends))
        [encoding] = tagged_tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return [each for token in encoding.ids for each in true_ids.get(token, (token,))]

    def _matched_ends(self, prompt: RenderedPrompt) -> Iterator[int]:
        """The ends of the trusted spans that the tokenizer really matches. Its flags may forbid a match in a word."""
        [encoding] = self._tokenizer.backend.encode_batch([prompt.text], add_special_tokens=False)
        for index, token in enumerate(encoding.ids):
            if token in self._tokens:
                start, end = encoding.token_to_chars(index) or (0, 0)
                nearest = bisect_left(prompt.places, (start,))
                for place in prompt.places[nearest : nearest + 1]:
                    if place.token == token and place.end <= end:
                        yield place.end

    @cached_property
    def _tagged_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[Any, list[int]]]:
        """A tokenizer that matches control tokens only when tagged, and the map from its ids to the real ones."""
        backend = self._tokenizer.backend
        tagged_tokenizer = tokenizers.Tokenizer(backend.model)  # shares the vocabulary
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(backend, step):
                setattr(tagged_tokenizer, step, getattr(backend, step))
        tagged_tokenizer.encode_special_tokens = backend.encode_special_tokens
        contents = {token: added.content + TOKEN_TAG * (token in self._tokens) for token, added in self._added.items()}
        tagged_tokenizer.add_tokens(
            [
                tokenizers.AddedToken(contents[token], **{flag: getattr(added, flag) for flag in TOKEN_FLAGS})
                for token, added in self._added.items()
            ]
        )
        # The vocabulary may have a control token as an ordinary piece too. That is spelled out by character.
        unknown = getattr(backend.model, "unk_token", None) or self._tokenizer.special_tokens.get("unk_token")
        true_ids = {
            token: [piece.id for character in spelling for piece in backend.model.tokenize(character)]
            for spelling, token in self._ids.items()
            if spelling != unknown and backend.model.token_to_id(spelling) == token
        }
        return tagged_tokenizer, true_ids | {
            tagged_tokenizer.token_to_id(content): [token] for token, content in contents.items()
        }

    def _matches_anywhere(self, added: tokenizers.AddedToken) -> bool:
        normalizer = self._tokenizer.backend.normalizer
        is_changed = added.normalized and normalizer and normalizer.normalize_str(added.content) != added.content
        return not (added.single_word or is_changed or self._tokenizer.backend.encode_special_tokens)


class _Joiner:
    """Finds the tokens that a template can build from two literals, with a role, number or third literal between."""

    def __init__(self, literals: set[str], longest: int) -> None:
        self._middles = {"", *_ROLES, *(each.lower() for each in literals)}
        self._endings = {each[-length:] for each in literals for length in range(1, longest)}
        self._beginnings = {each[:length] for each in literals for length in range(longest)}

    def heads(self, spelling: str) -> Iterator[str]:
        for cut in range(1, len(spelling)):
            if spelling[:cut] in self._endings and any(
                spelling[end:] in self._beginnings
                and (spelling[cut:end].lower() in self._middles or spelling[cut:end].isdigit())
                for end in range(cut, len(spelling) + 1)
            ):
                yield spelling[:cut]


def _trie_pattern(words: Iterable[str]) -> str:
    """Matches the longest of the sorted words, in a time that does not grow with their number."""
    branches = [
        re.escape(first) + _trie_pattern([word[1:] for word in group]) if first else ""
        for first, group in groupby(words, lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"
