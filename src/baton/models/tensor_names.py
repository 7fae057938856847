"""Where a family's checkpoints name a tensor otherwise than its modules do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# transformers stacks a layer's experts, and joins each one's gate and up.
USUAL_STACKS = {
    f"{stack}_proj{suffix}": tuple(f"{part}_proj.weight{suffix}" for part in stack.split("_"))
    for stack in ("gate_up", "up", "down")
    for suffix in ("", "_scale_inv")
}


@dataclass(frozen=True)
class TensorNames:
    renames: Mapping[str, str] = field(default_factory=dict)  # from a part of a stored name to the model's own
    # For a tensor `experts.KEY` that stacks all experts, the names within an expert of its equal ranges of rows.
    stacks: Mapping[str, tuple[str, ...]] = field(default_factory=USUAL_STACKS.copy)
