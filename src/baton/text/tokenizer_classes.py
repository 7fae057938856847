"""Builds the tokenizer that transformers' `AutoTokenizer` builds from a folder.

Most of transformers' tokenizer classes take only the vocabulary and the post-processor from `tokenizer.json`. The other
steps come from the class and from `tokenizer_config.json`.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import xxhash
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from baton.errors import SetupError
from baton.text.sentencepiece_model import from_sentencepiece
from baton.text.split_patterns import cased_words, words
from baton.text.tekken import from_tekken
from baton.text.tokenizer_files import TokenizerFiles, extra_special_tokens

Settings = dict[str, Any]

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_UNREAD_FILE = "tiktoken.model"
_PLAIN_BPE = {
    **dict.fromkeys(["dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"]),
    **dict.fromkeys(["fuse_unk", "byte_fallback", "ignore_merges"], False),
}

_SPACE = "▁"


class BuiltTokenizer(NamedTuple):
    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # by name, such as `eos_token`
    digest: str  # a hash of everything that affects token ids


def _byte_fallback(tokenizer: Tokenizer, unk_token: Any, *, strips_space: bool) -> None:
    model = tokenizer.model
    model.fuse_unk, model.byte_fallback, model.unk_token = True, True, unk_token and _token(unk_token).content
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strips_space)


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    _byte_fallback(tokenizer, None, strips_space=adds_space)


def _code_llama(tokenizer: Tokenizer, settings: Settings) -> None:
    _llama(tokenizer, settings | {"legacy": False})
    _byte_fallback(tokenizer, settings["unk_token"], strips_space=True)


def _gemma(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    _byte_fallback(tokenizer, settings["unk_token"], strips_space=False)


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _qwen(letters: str, tokenizer: Tokenizer, settings: Settings) -> None:
    pattern = Regex(words(letters=letters))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


class _TokenizerClass(NamedTuple):
    set_steps: Callable[[Tokenizer, Settings], None]
    defaults: Settings
    reads_merges_file: bool = False
    resets_special_flags: bool = False  # its special tokens strip no blanks, whatever the files say


_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILL_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
_QWEN_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
_CLASSES = {
    "LlamaTokenizer": _TokenizerClass(_llama, _LLAMA_TOKENS),
    "CodeLlamaTokenizer": _TokenizerClass(_code_llama, _LLAMA_TOKENS | _INFILL_TOKENS | {"add_bos_token": True}),
    "GemmaTokenizer": _TokenizerClass(
        _gemma, {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
    ),
    "GPT2Tokenizer": _TokenizerClass(_gpt2, dict.fromkeys(_LLAMA_TOKENS, "<|endoftext|>"), reads_merges_file=True),
    "Qwen2Tokenizer": _TokenizerClass(
        partial(_qwen, r"\p{L}"), _QWEN_TOKENS, reads_merges_file=True, resets_special_flags=True
    ),
    "Qwen3_5Tokenizer": _TokenizerClass(partial(_qwen, r"\p{L}\p{M}"), _QWEN_TOKENS),
}
_AS_SAVED = "TokenizersBackend"
_AS_SAVED_TYPES = (
    *("mistral", "mixtral", "mistral3", "ministral3", "smolvlm", "phi3", "glm4_moe", "glm4_moe_lite"),
    *("granite", "granitemoe", "granitemoehybrid", "modernbert"),
)
_CLASS_BY_MODEL_TYPE = {
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"], "Qwen2Tokenizer"),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "GemmaTokenizer"),
    "gpt2": "GPT2Tokenizer",
}
# For these, the model type overrides tokenizer_class.
_OVERRULING_MODEL_TYPES = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", *_AS_SAVED_TYPES)


def build_tokenizer(files: TokenizerFiles) -> BuiltTokenizer:
    has_json = files.tokenizer_name in files.vocabularies
    source = files.vocabularies.get(files.tokenizer_name, b"")
    class_name = _class_name(files, is_byte_level=b'"ByteLevel"' in source)
    kind = _CLASSES.get(class_name)
    settings = files.settings
    if has_json:
        saved = _load(files, files.tokenizer_name, lambda: Tokenizer.from_str(source.decode("utf-8-sig")))
    elif kind and kind.reads_merges_file and "vocab.json" in files.vocabularies:
        if "merges.txt" not in files.vocabularies:
            raise files.damaged("merges.txt", "there is no such file")
        vocabulary, merges = files.vocabularies["vocab.json"], files.vocabularies["merges.txt"]
        source = vocabulary + merges
        saved = _load(files, "vocab.json", lambda: Tokenizer(BPE(json.loads(vocabulary), _parse_merges(merges))))
    elif "tekken.json" in files.vocabularies:
        source, kind = files.vocabularies["tekken.json"], None
        saved, settings = _load(files, "tekken.json", partial(from_tekken, source, settings))
    elif "tokenizer.model" in files.vocabularies:
        source = files.vocabularies["tokenizer.model"]
        convert = partial(from_sentencepiece, source, settings, has_class=kind is not None)
        saved, settings = _load(files, "tokenizer.model", convert)
    else:
        raise _no_tokenizer(files)
    kind = kind if isinstance(saved.model, BPE) else None
    # The post-processor in a `tokenizer.json` already says whether to add these.
    ignored = ("add_bos_token", "add_eos_token") if has_json else ()
    settings = {name: value for name, value in settings.items() if name not in ignored}
    padding = {"pad_token": saved.padding["pad_token"]} if saved.padding else {}
    settings = padding | (kind.defaults if kind else {}) | settings
    tokenizer, special_tokens = _load(files, "tokenizer_config.json", lambda: _configure(saved, kind, settings, files))
    options = ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens")
    decisive = [
        kind and class_name,
        [settings.get(name) for name in (*options, "fix_mistral_regex")],
        sorted(special_tokens.items()),
        sorted((token, _state(added)) for token, added in tokenizer.get_added_tokens_decoder().items()),
    ]
    digest = xxhash.xxh3_64(source)
    digest.update(ascii(decisive).encode())
    return BuiltTokenizer(tokenizer, special_tokens, digest.hexdigest())


def _parse_merges(content: bytes) -> list[Any]:
    return [tuple(line.decode().split(" ")) for line in content.splitlines() if not line.startswith(b"#version")]


def _load(files: TokenizerFiles, name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except SetupError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise files.damaged(name, error) from None


def _no_tokenizer(files: TokenizerFiles) -> SetupError:
    if files.has(_UNREAD_FILE):
        return SetupError(
            f"{files.path} has its tokenizer only as {_UNREAD_FILE}, which Baton does not read; write a "
            "tokenizer.json with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    return SetupError(
        f"{files.path} has no {files.tokenizer_name}, nor another tokenizer that Baton reads; pass --tokenizer-path "
        "with the model that it was made from, or with a folder from transformers' AutoTokenizer.save_pretrained"
    )


def _class_name(files: TokenizerFiles, *, is_byte_level: bool) -> str:
    model_type = str(files.model_config.get("model_type"))
    named = files.settings.get("tokenizer_class") or files.model_config.get("tokenizer_class") or ""
    named, usual = str(named).removesuffix("Fast"), _CLASS_BY_MODEL_TYPE.get(model_type, _AS_SAVED)
    auto_map = files.settings.get("auto_map") or {}
    if isinstance(auto_map, list) or auto_map.get("AutoTokenizer"):  # the folder's own code, which is never run
        return named or usual
    if not named or model_type in _OVERRULING_MODEL_TYPES:
        return usual
    return _AS_SAVED if named == "LlamaTokenizer" and is_byte_level else named


def _configure(
    saved: Tokenizer, kind: _TokenizerClass | None, settings: Settings, files: TokenizerFiles
) -> tuple[Tokenizer, dict[str, str]]:
    tokenizer = saved
    if kind:
        tokenizer = Tokenizer(saved.model)  # shares the vocabulary, which is what takes time to load
        for name, value in _PLAIN_BPE.items():
            setattr(tokenizer.model, name, value)
        if saved.post_processor:
            tokenizer.post_processor = saved.post_processor
        kind.set_steps(tokenizer, settings)
    named, extra = _named_tokens(settings), list(map(_token, extra_special_tokens(settings)))
    special = [*named.values(), *extra]
    listed = _listed_tokens(files, settings, saved, {token.content for token in special})
    _add_tokens(tokenizer, listed, special, {token.content for token in named.values()})
    if kind and kind.resets_special_flags:
        tokenizer.add_tokens([AddedToken(token.content, special=True) for token in special])
    special_tokens = {name: token.content for name, token in named.items()}
    if "add_bos_token" in settings or "add_eos_token" in settings:
        _set_post_processor(tokenizer, settings, special_tokens)
    if settings.get("fix_mistral_regex") and _has_old_mistral_regex(tokenizer, files.model_config):
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(cased_words()), "isolated")
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, special_tokens


def _token(saved: str | Settings) -> AddedToken:
    if isinstance(saved, str):
        return AddedToken(saved, special=True)
    return AddedToken(saved["content"], **{flag: saved[flag] for flag in TOKEN_FLAGS if flag in saved})


def _state(token: AddedToken) -> tuple[Any, ...]:
    return (token.content, *(getattr(token, flag) for flag in TOKEN_FLAGS))


def _named_tokens(settings: Settings) -> dict[str, AddedToken]:
    """In the order in which those that the vocabulary lacks get their ids."""
    found = dict.fromkeys(_STANDARD_NAMES) | {name: each for name, each in settings.items() if name.endswith("_token")}
    for group in (settings.get("extra_special_tokens"), settings.get("model_specific_special_tokens")):
        found |= group if isinstance(group, dict) else {}
    return {name: _token(value) for name, value in found.items() if isinstance(value, str | dict)}


def _listed_tokens(files: TokenizerFiles, settings: Settings, saved: Tokenizer, special: set[str]) -> list[AddedToken]:
    """The added tokens that the files give an id, in id order."""
    if files.is_old_style:
        by_id = {
            token: AddedToken(content, normalized=content not in special, special=content in special)
            for content, token in files.json("added_tokens.json").items()
        } | saved.get_added_tokens_decoder()
    else:
        by_id = {int(token): _token(added) for token, added in settings["added_tokens_decoder"].items()}
    return [by_id[token] for token in sorted(by_id)]


def _add_tokens(tokenizer: Tokenizer, listed: list[AddedToken], special: list[AddedToken], named: set[str]) -> None:
    known = {token.content for token in (*tokenizer.get_added_tokens_decoder().values(), *listed)}
    new = listed + [token for token in special if token.content not in known]
    for token in new:
        if token.content in named:
            token.special = True
    tokenizer.add_tokens(new)


def _set_post_processor(tokenizer: Tokenizer, settings: Settings, special_tokens: dict[str, str]) -> None:
    first, last = (
        [special_tokens[name]] if settings.get(f"add_{name}") and name in special_tokens else []
        for name in ("bos_token", "eos_token")
    )
    ids = [(content, tokenizer.token_to_id(content)) for content in first + last]
    tokenizer.post_processor = processors.TemplateProcessing(single=[*first, "$A", *last], special_tokens=ids)


def _has_old_mistral_regex(tokenizer: Tokenizer, model_config: Settings) -> bool:
    return (
        model_config.get("model_type") == "mistral"
        and str(model_config.get("transformers_version") or "4").startswith("4")
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence)
        and tokenizer.get_vocab_size() > 100_000
    )
