"""Rotary position frequencies, from any of the ways in which configs have spelled them."""

from dataclasses import dataclass

import numpy as np

from baton.models.config import Config, ConfigValue

_SCALING_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Rotary:
    kind: str
    theta: float
    scaling: dict[str, float]

    @classmethod
    def from_config(cls, config: Config) -> "Rotary":
        section = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
        kind = section.text("rope_type", section.text("type", "default"))
        if kind not in _SCALING_FIELDS:
            raise config.unsupported("rope_type", kind, f"one of these: {', '.join(_SCALING_FIELDS)}")
        share = section.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1))
        if share != 1:
            raise config.unsupported("partial_rotary_factor", share, "rotation over whole heads")
        if config.flag("rope_interleaved", False):
            raise config.unsupported("rope_interleaved", True, "rotation between the halves of a head")
        theta = section.positive("rope_theta", config.positive("rope_theta", 10_000))
        scaling = {name: section.positive(name) for name in _SCALING_FIELDS[kind]}
        if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
            raise section.invalid("high_freq_factor", "above low_freq_factor")
        return cls(kind, theta, scaling)

    @property
    def shape(self) -> dict[str, ConfigValue]:
        scaling = {f"rope_scaling.{name}": value for name, value in self.scaling.items()}
        return {"rope_type": self.kind, "rope_theta": self.theta, **scaling}

    def frequencies(self, head_dim: int) -> list[float]:
        """Radians per position, rounded to float32 at the same steps as in training."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        plain = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        slowed = plain / self.scaling.get("factor", 1.0)
        if self.kind == "llama3":
            # Pairs that turned many times within the training context keep their speed.
            turns = self.scaling["original_max_position_embeddings"] * plain / (2 * np.pi)
            low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            slowed = (1 - kept) * slowed + kept * plain
        return [float(frequency) for frequency in slowed]
