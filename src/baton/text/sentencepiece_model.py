"""Converts SentencePiece's `tokenizer.model` as transformers does, for a folder that has no `tokenizer.json`."""

import re
from collections.abc import Container, Iterator
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram

from baton.errors import SetupError, install_hint

_SPACE = "▁"
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # types of piece
_UNIGRAM = 1


def from_sentencepiece(
    content: bytes, settings: dict[str, Any], *, has_class: bool
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the settings with what the file implies. A tokenizer class takes only the vocabulary."""
    model = _parse(content)
    added_types = (_CONTROL, _USER_DEFINED) if has_class else (_CONTROL,)
    added = [
        {"content": each.piece, "normalized": False, "special": each.type == _CONTROL}
        for each in model.pieces
        if each.type in added_types
    ]
    defaults: dict[str, Any] = {} if "extra_special_tokens" in settings else {"additional_special_tokens": added}
    if has_class:
        return Tokenizer(_bpe_by_id([each.piece for each in model.pieces])), defaults | settings
    for name in ("bos", "eos", "unk"):
        if getattr(model.trainer_spec, f"{name}_id") >= 0:
            defaults[f"{name}_token"] = getattr(model.trainer_spec, f"{name}_piece")
    if model.normalizer_spec.add_dummy_prefix and (listed := settings.get("added_tokens_decoder")):
        # So that each text between added tokens gets its own leading space.
        as_written = {token: each | {"normalized": False} for token, each in listed.items()}
        settings = settings | {"added_tokens_decoder": as_written}
    return _as_trained(model, settings), defaults | settings


def _parse(content: bytes) -> Any:
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError:
        raise SetupError(
            f"this model has only a tokenizer.model, which needs sentencepiece; {install_hint('sentencepiece')}"
        ) from None
    if not (model := ModelProto.FromString(content)).pieces:
        raise ValueError("it has no pieces")
    return model


def _halves(piece: str, known: Container[str]) -> Iterator[tuple[str, str]]:
    return ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)) if piece[:cut] in known and piece[cut:] in known)


def _bpe_by_id(pieces: list[str]) -> BPE:
    ids = {piece: token for token, piece in enumerate(pieces)}
    return BPE(ids, [pair for piece in ids for pair in _halves(piece, ids)])


def _as_trained(model: Any, settings: dict[str, Any]) -> Tokenizer:
    trainer, pieces = model.trainer_spec, [each.piece for each in model.pieces]
    if trainer.model_type == _UNIGRAM:
        scored = [(each.piece, each.score) for each in model.pieces]
        tokenizer = Tokenizer(Unigram(scored, trainer.unk_id, trainer.byte_fallback))
    else:
        pieces = _renamed(pieces, settings.get("added_tokens_decoder") or {})
        tokenizer = Tokenizer(_bpe_by_score(model, pieces))
    whole = [piece for piece, each in zip(pieces, model.pieces, strict=True) if each.type == _USER_DEFINED]
    _set_steps(tokenizer, model, whole, is_legacy=bool(settings.get("legacy", True)))
    return tokenizer


def _renamed(pieces: list[str], added: dict[str, Any]) -> list[str]:
    """A fine-tuned model may have given a placeholder's id to a token of its own."""
    names = {int(token): each["content"] for token, each in added.items()}
    taken = {piece for token, piece in enumerate(pieces) if token not in names}
    return [piece if names.get(token, piece) in taken else names[token] for token, piece in enumerate(pieces)]


def merges_by_score(scores: dict[str, float]) -> list[tuple[str, str]]:
    return [pair for piece in sorted(scores, key=lambda piece: -scores[piece]) for pair in _halves(piece, scores)]


def _bpe_by_score(model: Any, pieces: list[str]) -> BPE:
    scores = {piece: each.score for piece, each in zip(pieces, model.pieces, strict=True) if each.type == _NORMAL}
    return BPE(
        {piece: token for token, piece in enumerate(pieces)},
        merges_by_score(scores),
        unk_token=model.trainer_spec.unk_piece,
        fuse_unk=True,
        byte_fallback=model.trainer_spec.byte_fallback,
        ignore_merges=any(each.type == _USER_DEFINED for each in model.pieces),
    )


def _set_steps(tokenizer: Tokenizer, model: Any, whole_pieces: list[str], *, is_legacy: bool) -> None:
    spec = model.normalizer_spec
    normalizing: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    splitting: list[Any] = []
    decoding: list[Any] = [decoders.Replace(_SPACE, " ")]
    if spec.remove_extra_whitespaces:
        normalizing.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if spec.escape_whitespaces:
        normalizing.append(normalizers.Replace(" ", _SPACE))
    if model.trainer_spec.byte_fallback:
        decoding.append(decoders.ByteFallback())
    decoding.append(decoders.Fuse())
    if spec.add_dummy_prefix:
        if is_legacy:  # Metaspace adds no space to a text that starts with one
            normalizing.append(normalizers.Replace(Regex(rf"\A{_SPACE}"), _SPACE * 2))
        splitting.append(pre_tokenizers.Metaspace(_SPACE, "always" if is_legacy else "first", split=False))
        decoding.append(decoders.Strip(" ", left=1))
    if whole_pieces:
        longest_first = sorted(whole_pieces, key=len, reverse=True)
        splitting.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(normalizing), decoders.Sequence(decoding)
    if splitting:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting)
