"""First guesses at what a model's steps cost, from its sizes. Measured steps correct them."""

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.core.costs import CostShape
from baton.layout import PageLayout, uses_state_pages

_FREE_ROWS = {"cpu": 5, "cuda": 64}
_SHARE_OF_16_BIT_SIZE = {None: 1, "int8": 1 / 2, "int4": 1 / 3.5}


def step_bytes(config: EngineConfig, checkpoint: Checkpoint) -> float:
    """The weights that a step of one token reads."""
    return _row_flops(checkpoint) * _SHARE_OF_16_BIT_SIZE[config.quantization]


def cost_shape(config: EngineConfig, checkpoint: Checkpoint, layout: PageLayout) -> CostShape:
    row_flops, hidden = _row_flops(checkpoint), checkpoint.hidden_size
    attention_layers = sum(not uses_state_pages(state) for state in layout.layers[: layout.model_layers])
    return CostShape(
        free_rows=_FREE_ROWS["cuda" if config.device == "cuda" else "cpu"],
        head_share=min(2 * checkpoint.vocab_size * hidden / row_flops, 0.5),
        rows_per_pair=4 * hidden * attention_layers / row_flops,
        units_per_context_token=layout.page_bytes / layout.page_size / step_bytes(config, checkpoint),
    )


def _row_flops(checkpoint: Checkpoint) -> float:
    """A row takes two FLOPs for each weight that it uses, which equals their bytes at 16 bits.

    About half of an MoE row's FLOPs are in its experts.
    """
    return checkpoint.weight_bytes / max(checkpoint.model.moe_sparsity / 2, 1)
