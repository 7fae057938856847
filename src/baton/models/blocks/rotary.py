"""Rotary position frequencies, from any of the ways in which configs have spelled them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton.models.config import ModelConfig

_Floats = NDArray[np.floating]


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position
    scale: float = 1.0  # of the values that it turns
    latent_score_scale: float = 1.0  # of whole scores, in latent attention, which turns only part of a key
    context_tokens: int = 0  # how far it stretches the context, if the config's length need not say


def read_rotary(config: ModelConfig, head_dim: int, *, may_be_partial: bool = False, label: str = "rope") -> Rotary:
    settings = _settings(config, label)
    config.refuse("rope_interleaved")
    share = settings.positive("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and not may_be_partial):
        raise config.unsupported("partial_rotary_factor", share, "rotation over whole heads")
    if (turned := int(head_dim * share)) % 2 or not turned:
        raise config.unsupported("head_dim", head_dim, "an even number of rotary values in a head")
    # Rounded to float32 at the same steps as in training.
    exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
    plain = 1 / (settings.positive("rope_theta", 10_000) ** exponents.astype(np.float64)).astype(np.float32)
    return _KINDS[settings.choice("rope_type", *_KINDS)](plain, settings)


def _settings(config: ModelConfig, label: str) -> ModelConfig:
    """Newer configs have it all in `rope_parameters`, and older ones in `rope_scaling` and beside it."""
    name = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    settings, outer = config.section(name, f"{label}."), config.values
    if any(isinstance(value, dict) for value in settings.values.values()):
        raise config.unsupported(name, settings.values, "one kind of rotary for all layers")
    settings = settings.with_defaults(
        rope_type=settings.values.get("type"),
        rope_theta=outer.get("rope_theta"),
        partial_rotary_factor=outer.get("partial_rotary_factor"),
        original_max_position_embeddings=outer.get("max_position_embeddings"),
    )
    overriding = {name: outer[name] for name in ["original_max_position_embeddings"] if config.has(name)}
    return settings.with_values(max_position_embeddings=outer.get("max_position_embeddings"), **overriding)


def _default(plain: _Floats, settings: ModelConfig) -> Rotary:
    return Rotary(tuple(plain.tolist()))


def _linear(plain: _Floats, settings: ModelConfig) -> Rotary:
    return Rotary(tuple((plain / settings.positive("factor")).tolist()))


def _llama3(plain: _Floats, settings: ModelConfig) -> Rotary:
    """Pairs that turned many times within the training context keep their speed, and the others slow down."""
    factor = settings.positive("factor")
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if high <= low:
        raise settings.invalid("high_freq_factor", "above low_freq_factor")
    turns = settings.positive("original_max_position_embeddings") * plain / (2 * np.pi)
    return Rotary(_blend(plain, factor, kept=(turns - low) / (high - low)))


def _yarn(plain: _Floats, settings: ModelConfig) -> Rotary:
    """The same idea, blended by a pair's index, and with sharper scores to make up for the longer context."""
    trained_tokens = settings.positive("original_max_position_embeddings")
    stretch = None if settings.has("factor") else settings.unnoted.count("max_position_embeddings") / trained_tokens
    factor = settings.positive("factor", stretch)
    if (theta := settings.positive("rope_theta", 10_000)) <= 1:
        raise settings.invalid("rope_theta", "above 1")

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained_tokens / (2 * math.pi * times)) / math.log(theta)

    def optional(name: str) -> float:
        return settings.positive(name) if settings.values.get(name) else 0

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(optional("beta_fast") or 32), pair_that_turns(optional("beta_slow") or 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = (np.arange(len(plain), dtype=np.float32) - first) / (last - first or 0.001)
    of_turned, of_all = optional("mscale"), optional("mscale_all_dim")
    scale = sharpening(of_turned) / sharpening(of_all) if of_turned and of_all else sharpening(1)
    return Rotary(
        _blend(plain, factor, kept=1 - slowed),
        scale=settings.positive("attention_factor", scale),
        latent_score_scale=sharpening(of_all) ** 2,
        context_tokens=round(trained_tokens * factor),
    )


def _blend(plain: _Floats, factor: float, kept: _Floats) -> tuple[float, ...]:
    kept = np.clip(kept, 0, 1)
    return tuple(((1 - kept) * (plain / factor) + kept * plain).tolist())


_KINDS: dict[str, Callable[[_Floats, ModelConfig], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
