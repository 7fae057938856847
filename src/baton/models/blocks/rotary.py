"""Rotary position embedding (RoPE): frequencies, with linear, Llama 3, YaRN, LongRoPE and proportional scaling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from baton.models.config import SERVED_CONTEXT, HFConfig
from baton.ops.elementary import log, power

_Floats = NDArray[np.floating]

_LEAST_THETA = 1e-3  # below this, angles grow too large to have a meaningful sine


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position
    scale: float = 1.0  # multiplies the cosines and sines
    latent_score_scale: float = 1.0  # multiplies MLA's attention scores, since MLA rotates only part of a key
    context_tokens: int = 0  # the context length after scaling, which max_position_embeddings may understate
    axes: tuple[int, ...] = ()  # M-RoPE: the axis of a token's position that each frequency takes


def read_rotary(config: HFConfig, head_dim: int, *, may_be_partial: bool = False, label: str = "rope") -> Rotary:
    settings = rope_settings(config, label)
    config.refuse("rope_interleaved")
    is_proportional = settings.values.get("rope_type") == "proportional"  # which applies the fraction by itself
    rotary_fraction = 1 if is_proportional else settings.positive("partial_rotary_factor", 1)
    if rotary_fraction > 1 or (rotary_fraction < 1 and not may_be_partial):
        raise config.unsupported("partial_rotary_factor", rotary_fraction, "rotation over whole heads")
    if (rotary_dim := int(head_dim * rotary_fraction)) % 2 or not rotary_dim:
        raise config.unsupported("head_dim", head_dim, "an even number of rotary values in a head")
    # Rounded to float32 at the same steps as in training.
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    if (theta := settings.positive("rope_theta", 10_000)) < _LEAST_THETA:
        raise settings.invalid("rope_theta", f"at least {_LEAST_THETA}")
    unscaled = 1 / np.array([power(theta, exponent) for exponent in exponents.tolist()], np.float32)
    return _SCALINGS[settings.choice("rope_type", *_SCALINGS)](unscaled, settings)


def interleave_axes(rotary: Rotary, config: HFConfig, default_sections: Sequence[int]) -> Rotary:
    """Interleaved M-RoPE: frequencies take time, height and width in turn, until an axis has had its section."""
    settings = rope_settings(config)
    if len(sections := settings.integers("mrope_section", default_sections)) != len(default_sections):
        raise settings.invalid("mrope_section", f"a list of {len(default_sections)} counts")
    turns = (divmod(index, len(sections)) for index in range(len(rotary.frequencies)))
    return replace(rotary, axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))


def rope_settings(config: HFConfig, label: str = "rope") -> HFConfig:
    """Merges the RoPE settings. Newer configs use `rope_parameters`, older ones `rope_scaling` and top-level keys."""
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
    lengths = {name: outer.get(name) for name in ("max_position_embeddings", SERVED_CONTEXT)}
    return settings.with_values(**lengths, **overriding)


def _default(unscaled: _Floats, settings: HFConfig) -> Rotary:
    return Rotary(tuple(unscaled.tolist()))


def _linear(unscaled: _Floats, settings: HFConfig) -> Rotary:
    return Rotary(tuple((unscaled / settings.positive("factor")).tolist()))


def _divided(unscaled: _Floats, settings: HFConfig, name: str = "divisors") -> Rotary:
    """A divisor for each frequency, which is how a GGUF file keeps Llama 3's scaling."""
    if min(divisors := settings.numbers(name, [1] * len(unscaled))) <= 0:
        raise settings.invalid(name, "positive numbers")
    return Rotary(tuple((unscaled / np.array(divisors, np.float32)).tolist()))


def _proportional(unscaled: _Floats, settings: HFConfig) -> Rotary:
    """Only the highest of a whole head's frequencies rotate."""
    is_rotated = np.arange(len(unscaled)) < int(settings.positive("partial_rotary_factor", 1) * len(unscaled))
    return Rotary(tuple((unscaled * is_rotated / settings.positive("factor", 1)).tolist()))


def _longrope(unscaled: _Floats, settings: HFConfig) -> Rotary:
    """LongRoPE has divisors for short sequences and for long ones.

    Changing them as a sequence grows would void its KV, so the served context length chooses them once.
    """
    trained_tokens, stated_tokens = (
        settings.count("original_max_position_embeddings", least=2),
        settings.count("max_position_embeddings"),
    )
    is_long = settings.unrecorded.count(SERVED_CONTEXT, stated_tokens) > trained_tokens
    if not settings.has(name := "long_factor" if is_long else "short_factor"):
        raise settings.invalid(name, f"a list of {len(unscaled)} numbers")
    stretch = max(settings.positive("factor", stated_tokens / trained_tokens), 1)
    scale = settings.positive("attention_factor", math.sqrt(1 + log(stretch) / log(trained_tokens)))
    return Rotary(_divided(unscaled, settings, name).frequencies, scale)


def _llama3(unscaled: _Floats, settings: HFConfig) -> Rotary:
    """Llama 3 scaling: keeps high frequencies, divides low ones by `factor`, and interpolates between them."""
    factor = settings.positive("factor")
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if high <= low:
        raise settings.invalid("high_freq_factor", "above low_freq_factor")
    rotations = settings.positive("original_max_position_embeddings") * unscaled / (2 * np.pi)
    return Rotary(_blend(unscaled, factor, kept=(rotations - low) / (high - low)))


def _yarn(unscaled: _Floats, settings: HFConfig) -> Rotary:
    """YaRN: interpolates like Llama 3 but by dimension index, and scales attention up for the longer context."""
    trained_tokens = settings.positive("original_max_position_embeddings")
    stretch = None if settings.has("factor") else settings.unrecorded.count("max_position_embeddings") / trained_tokens
    factor = settings.positive("factor", stretch)
    if (theta := settings.positive("rope_theta", 10_000)) <= 1:
        raise settings.invalid("rope_theta", "above 1")

    def pair_with_rotations(times: float) -> float:
        return len(unscaled) * log(trained_tokens / (2 * math.pi * times)) / log(theta)

    def optional(name: str) -> float:
        return settings.positive(name) if settings.values.get(name) else 0

    def attention_scale(strength: float) -> float:
        return 1 + 0.1 * strength * log(max(factor, 1))

    first, last = pair_with_rotations(optional("beta_fast") or 32), pair_with_rotations(optional("beta_slow") or 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(unscaled) - 1)
    slowed = (np.arange(len(unscaled), dtype=np.float32) - first) / (last - first or 0.001)
    mscale, mscale_all_dim = optional("mscale"), optional("mscale_all_dim")
    scale = (
        attention_scale(mscale) / attention_scale(mscale_all_dim) if mscale and mscale_all_dim else attention_scale(1)
    )
    return Rotary(
        _blend(unscaled, factor, kept=1 - slowed),
        scale=settings.positive("attention_factor", scale),
        latent_score_scale=power(attention_scale(mscale_all_dim), 2),
        context_tokens=round(trained_tokens * factor),
    )


def _blend(unscaled: _Floats, factor: float, kept: _Floats) -> tuple[float, ...]:
    kept = np.clip(kept, 0, 1)
    return tuple(((1 - kept) * (unscaled / factor) + kept * unscaled).tolist())


_SCALINGS: dict[str, Callable[[_Floats, HFConfig], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divided": _divided,
}
