"""A model's tokenizer and the settings saved beside it."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from baton.text.byte_level import BYTE_OF_CHARACTER
from baton.text.tokenizer_classes import build_tokenizer
from baton.text.tokenizer_files import GivenTemplate, TokenizerFiles

_SLICE_CHARS = 2**16
_TOKENS_PER_CUT = 256  # an upper bound on the tokens that splitting a text can add
_LONG_TOKENS = 2**12  # below this, decoding is faster than releasing and retaking the GIL


class SpecialFrame(NamedTuple):
    """The special tokens that a model expects around one text, or around and between two."""

    pieces: list[list[int]]  # one more than the texts
    second_from: int | None = None  # of a pair: how many special tokens come before the first token of type 1

    @property
    def length(self) -> int:
        return sum(map(len, self.pieces))

    def around(self, *texts: Sequence[int]) -> list[int]:
        tokens = list(self.pieces[0])
        for text, piece in zip(texts, self.pieces[1:], strict=True):
            tokens += [*text, *piece]
        return tokens


class Tokenizer:
    def __init__(self, path: Path, chat_template: GivenTemplate | None = None) -> None:
        self.files = TokenizerFiles(path, chat_template)
        self.backend, self.special_tokens, self.digest = build_tokenizer(self.files)
        self._bytes_by_token: dict[int, bytes] = {}

    @cached_property
    def vocab_size(self) -> int:
        return int(self.backend.get_vocab_size())

    @cached_property
    def longest_token_chars(self) -> int:
        return max(len(self.backend.id_to_token(token) or "") for token in range(self.vocab_size))

    @property
    def eos_token_ids(self) -> frozenset[int]:
        token = self.token_id(self.special_tokens.get("eos_token", ""))
        return frozenset(() if token is None else (token,))

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self.backend.token_to_id(spelling)
        return token

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Runs without the GIL."""
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def frame(self, text_count: int) -> SpecialFrame:
        probe = self.backend.encode("a", "a" if text_count == 2 else None)
        pieces: list[list[int]] = [[] for _ in range(text_count + 1)]
        texts_seen, first_type_count = 0, 0
        for token, text, kind in zip(probe.ids, probe.sequence_ids, probe.type_ids, strict=True):
            if text is None:
                pieces[texts_seen].append(token)
                first_type_count += kind == 0
            else:
                texts_seen = text + 1
        return SpecialFrame(pieces, first_type_count if any(probe.type_ids) else None)

    def has_more_tokens(self, texts: Sequence[str], limit: int) -> bool:
        """True if the texts are certainly over the limit. It works in slices, as `encode` may need gigabytes."""
        count = 0
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARS):
                piece = text[start : start + _SLICE_CHARS]
                [encoding] = self.backend.encode_batch_fast([piece], add_special_tokens=False)
                count += len(encoding) - (_TOKENS_PER_CUT if start + _SLICE_CHARS < len(text) else 0)
                if count > limit + _TOKENS_PER_CUT:
                    return True
        return False

    def leading_text(self, text: str, limit: int) -> str:
        """All of the text, or a start of it that certainly has over `limit` tokens. It works in slices too."""
        count = 0
        for end in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
            [encoding] = self.backend.encode_batch_fast([text[end - _SLICE_CHARS : end]], add_special_tokens=False)
            if (count := count + len(encoding) - _TOKENS_PER_CUT) > limit + _TOKENS_PER_CUT:
                return text[:end]
        return text

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Releases the GIL for long inputs."""
        if len(tokens) > _LONG_TOKENS:
            return str(self.backend.decode_batch([tokens], skip_special_tokens)[0])
        return str(self.backend.decode(list(tokens), skip_special_tokens))

    def token_spans(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token of a raw prompt stands for; (0, 0) for an added one. Runs without the GIL."""
        spans: list[tuple[int, int]] = self.backend.encode_batch([text])[0].offsets
        return spans

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        if token not in self._bytes_by_token:
            self._bytes_by_token[token] = self._spell(token)
        return self._bytes_by_token[token]

    def _spell(self, token: int) -> bytes:
        spelling: str = self.backend.id_to_token(token) or ""
        if self._is_byte_level:
            in_alphabet = all(character in BYTE_OF_CHARACTER for character in spelling)
            return bytes(map(BYTE_OF_CHARACTER.__getitem__, spelling)) if in_alphabet else spelling.encode()
        if single_byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(single_byte[1])
        # Decode it after another token, since a decoder may drop the first token's leading space.
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        return frozenset(token for token, added in self.backend.get_added_tokens_decoder().items() if added.special)

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self.backend.decoder)
