"""Converts Mistral's `tekken.json`, for a folder that has no `tokenizer.json`."""

import json
from base64 import b64decode
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from baton.text.byte_level import BYTE_OF_CHARACTER
from baton.text.sentencepiece_model import merges_by_score

# Files before version 7 do not list their special tokens.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_MAX_SPECIAL_TOKENS = 2**16
_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}


def from_tekken(content: bytes, settings: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the settings with what the file implies. Special tokens take the first ids."""
    saved = json.loads(content)
    config, listed = saved["config"], saved.get("special_tokens")
    named = {each["rank"]: each["token_str"] for each in listed} if listed else dict(enumerate(_FIRST_SPECIAL_TOKENS))
    if (special_count := config.get("default_num_special_tokens", len(named))) > _MAX_SPECIAL_TOKENS:
        raise ValueError(f"it claims {special_count} special tokens")
    special = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(special_count)]
    to_alphabet = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    entries = saved["vocab"][: config["default_vocab_size"] - special_count]
    pieces = [b64decode(each["token_bytes"]).decode("latin-1").translate(to_alphabet) for each in entries]
    merges = merges_by_score({piece: -rank for rank, piece in enumerate(pieces)})
    tokenizer = Tokenizer(
        BPE({piece: token for token, piece in enumerate(special + pieces)}, merges, ignore_merges=True)
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(config["pattern"]), "isolated"), to_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(each, special=True) for each in special])
    return tokenizer, _SETTINGS | settings
