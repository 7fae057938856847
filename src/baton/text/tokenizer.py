"""A model's tokenizer and the settings saved beside it."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from baton.errors import SetupError

_REMEDY = "download the model again, or copy the file from the model that it was made from"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "tokenizer.json"
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(self.path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises no narrower type
            raise SetupError(f"cannot read {self.path}: {error}; {_REMEDY}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._bytes_by_token: dict[int, bytes] = {}
        self.settings = read_settings(folder / "special_tokens_map.json") | read_settings(
            folder / "tokenizer_config.json"
        )

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """Such as `eos_token`, by the names that chat templates use."""
        named = {name: value for name, value in self.settings.items() if name.endswith("_token")}
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def vocab_size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @cached_property
    def longest_token_chars(self) -> int:
        return max(len(self._tokenizer.id_to_token(token) or "") for token in range(self._tokenizer.get_vocab_size()))

    @property
    def eos_token_ids(self) -> frozenset[int]:
        token = self.token_id(self.special_tokens.get("eos_token", ""))
        return frozenset(() if token is None else (token,))

    def to_json(self) -> str:
        """The tokenizer in use, as a `tokenizer.json` would hold it."""
        serialized: str = self._tokenizer.to_str()
        return serialized

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(spelling)
        return token

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Runs without the GIL."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens)
        return text

    def token_spans(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token of a raw prompt stands for; (0, 0) for an added one. Runs without the GIL."""
        spans: list[tuple[int, int]] = self._tokenizer.encode_batch([text])[0].offsets
        return spans

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        if token not in self._bytes_by_token:
            self._bytes_by_token[token] = self._spell(token)
        return self._bytes_by_token[token]

    def _spell(self, token: int) -> bytes:
        spelling: str = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            in_alphabet = all(character in _BYTE_OF_CHARACTER for character in spelling)
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, spelling)) if in_alphabet else spelling.encode()
        if single_byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(single_byte[1])
        # Behind another token, since a decoder may treat the first of a text apart, as by dropping its space.
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        return frozenset(token for token, added in self._tokenizer.get_added_tokens_decoder().items() if added.special)

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self._tokenizer.decoder)


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object from a file that a model need not have."""
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}; {_REMEDY}") from None
    if not isinstance(settings, dict):
        raise SetupError(f"{path} is not a JSON object; {_REMEDY}")
    return settings


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()
