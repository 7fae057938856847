"""Writes a GGUF file's tokenizer and chat templates as the files that transformers would have saved."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.checkpoint.gguf.config import END_TOKENS
from baton.checkpoint.gguf.header import part_names, read_header
from baton.models.config import HFConfig
from baton.text.sentencepiece_model import merges_by_score
from baton.text.split_patterns import BLANKS, CONTRACTIONS, cased_words, words

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of token
_SPACE = "▁"
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATE_KEYS = {
    "chat_template.jinja": "tokenizer.chat_template",
    "additional_chat_templates/tool_use.jinja": "tokenizer.chat_template.tool_use",
}
_MAX_CUT_CHARS = 2**27  # finding merges cuts each piece at every place; real vocabularies stay far below this

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_ASCII_PUNCTUATION = r"[!-/:-@\[-`{-~]"
# The letters that have a case, less some rare scripts.
_CASED_LETTERS = (
    r"[[\p{Lu}\p{Ll}\p{Lt}]&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1df2f}]]"
)


class _Splitting(NamedTuple):
    """What a file leaves out of a byte-level tokenizer, and only names."""

    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    ignores_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # unless the file says otherwise
    is_nfc: bool = False


def _named(names: str, *patterns: str, **options: bool) -> dict[str, _Splitting]:
    return dict.fromkeys(names.split(), _Splitting(patterns, **options))


_SPLITTINGS = {
    **_named("gpt-2 phi-2 olmo trillion granite-docling mellum", _GPT2),
    **_named("smollm starcoder refact command-r minerva-7b", r"\p{N}", _GPT2),
    **_named("llama-bpe llama3 llama-v3 falcon3 lfm2", words("{1,3}"), ignores_merges=True, adds_bos=True),
    **_named("dbrx smaug-bpe", words("{1,3}")),
    **_named("glm4", words("{1,3}"), ignores_merges=True),
    **_named("qwen2 deepseek-r1-qwen", words(), is_nfc=True),
    **_named("qwen35", words(letters=r"\p{L}\p{M}"), is_nfc=True),
    **_named("tekken pixtral", cased_words(), ignores_merges=True, adds_bos=True),
    **_named("gpt-4o llama4", cased_words("{1,3}", ending=f"{CONTRACTIONS}?")),
    **_named("deepseek-coder", r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"),
    **_named(
        "deepseek-llm",
        *(r"[\r\n]", rf"\s?{_CASED_LETTERS}+", r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
        *(r"\s+$", _CJK, r"\p{N}+"),
    ),
    **_named(
        "deepseek-v3",
        *(r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+"),
        _ASCII_PUNCTUATION + r"[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + BLANKS,
    ),
}


def tokenizer_files(path: Path) -> dict[str, bytes]:
    metadata = read_header(path).metadata
    if "tokenizer.ggml.tokens" not in metadata.values and "split.no" in metadata.values:
        metadata = read_header(path.with_name(part_names(path.name)[0])).metadata
    metadata = metadata.with_defaults(**{"tokenizer.ggml.model": "", "tokenizer.ggml.pre": ""})
    is_byte_level = metadata.choice("tokenizer.ggml.model", "gpt2", "llama", "gemma4") == "gpt2"
    tokens = _listed(metadata, "tokens", str)
    kinds = _listed(metadata, "token_type", int, len(tokens), default=_NORMAL)
    # Published files have mistyped these.
    kinds = [_CONTROL if spelling in END_TOKENS else kind for spelling, kind in zip(tokens, kinds, strict=True)]
    named = {name: _named_token(metadata, key, tokens, is_byte_level) for name, key in _NAMED_TOKENS.items()}
    steps, adds_bos = _byte_level(metadata) if is_byte_level else _sentencepiece(metadata, tokens, kinds, named)
    steps["model"] |= {"type": "BPE", "vocab": {spelling: token for token, spelling in enumerate(tokens)}}
    as_written = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": token, "content": tokens[token], "special": kind != _USER_DEFINED, **as_written}
        for token, kind in enumerate(kinds)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and tokens[token]
    ]
    if metadata.values.get("general.architecture") == "phi3" and not is_byte_level:
        for each in added:  # the format has no flag for the blanks that Phi-3's tokens take with them
            each["rstrip"] = each["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    first, last = (
        [named[name]] if named[name] and metadata.flag(f"tokenizer.ggml.add_{name}", default) else []
        for name, default in (("bos_token", adds_bos), ("eos_token", False))
    )
    steps["post_processor"] = _around(first, last, steps["model"]["vocab"])
    templates = {
        file: metadata.text(key, "").encode() for file, key in _TEMPLATE_KEYS.items() if metadata.text(key, "")
    }
    return {
        "tokenizer.json": msgspec.json.encode({"version": "1.0", "added_tokens": added, **steps}),
        "tokenizer_config.json": msgspec.json.encode(named),
        **templates,
    }


def _listed(metadata: HFConfig, name: str, kind: Any, count: int | None = None, default: object = None) -> list[Any]:
    key = f"tokenizer.ggml.{name}"
    values = metadata.values.get(key, None if default is None or count is None else [default] * count)
    # An array's items are all of one type.
    if not isinstance(values, list) or count not in (None, len(values)) or (values and not isinstance(values[0], kind)):
        raise metadata.invalid(key, "a list" if count is None else f"a list of {count} numbers")
    return values


def _named_token(metadata: HFConfig, name: str, tokens: list[str], is_byte_level: bool) -> str | None:
    key = f"tokenizer.ggml.{name}_token_id"
    usual = None if is_byte_level else {"unknown": 0, "bos": 1, "eos": 2}.get(name)
    token = metadata.count(key, least=-1) if metadata.has(key) else usual
    return tokens[token] if token is not None and 0 <= token < len(tokens) else None


def _merges(metadata: HFConfig) -> list[tuple[str, str]]:
    # A merge's first half may itself be a space.
    return [(merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in _listed(metadata, "merges", str)]


def _byte_level(metadata: HFConfig) -> tuple[Json, bool]:
    splitting = _SPLITTINGS[metadata.choice("tokenizer.ggml.pre", *_SPLITTINGS)]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    steps = {
        "normalizer": {"type": "NFC"} if splitting.is_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, to_bytes]},
        "decoder": to_bytes,
        "model": {"merges": _merges(metadata), "ignore_merges": splitting.ignores_merges},
    }
    return steps, splitting.adds_bos


def _sentencepiece(
    metadata: HFConfig, tokens: list[str], kinds: list[int], named: dict[str, str | None]
) -> tuple[Json, bool]:
    scores = zip(tokens, kinds, _listed(metadata, "scores", int | float, len(tokens), default=0), strict=True)
    has_merges = metadata.values["tokenizer.ggml.model"] == "gemma4"
    adds_space = not has_merges and metadata.flag("tokenizer.ggml.add_space_prefix", True)
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if sum(len(spelling) ** 2 for spelling in tokens) > _MAX_CUT_CHARS:
        raise metadata.invalid("tokenizer.ggml.tokens", "far shorter pieces")
    normal = {spelling: score for spelling, kind, score in scores if kind == _NORMAL}
    merges = _merges(metadata) if has_merges else merges_by_score(normal)
    steps = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": named["unk_token"]},
    }
    return steps, True


def _around(first: list[str | None], last: list[str | None], vocabulary: dict[str | None, int]) -> Json:
    """The post-processor that adds these tokens around a text."""
    before, after = ([{"SpecialToken": {"id": each, "type_id": 0}} for each in side] for side in (first, last))
    single = [*before, {"Sequence": {"id": "A", "type_id": 0}}, *after]
    special = {each: {"id": each, "ids": [vocabulary[each]], "tokens": [each]} for each in first + last}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}
