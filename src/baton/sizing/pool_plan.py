"""Divides a KV pool between full-attention pages and state pages, which hold sliding-window or recurrent state."""

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig, flag_name
from baton.core.state_pages import StateShape
from baton.errors import SetupError
from baton.layout import PageLayout, PoolLayout, RecurrentState, reach_tokens

_WINDOW_PAGES_PER_PAGE, _LEAST_WINDOWS, _FIRST_CONTEXT_WEIGHT = 0.5, 4, 0.25
_RECURRENT_BYTES_PER_PAGE_BYTE, _LEAST_RECURRENT_STATES = 0.9, 8
_EMPTY_PAGES_PER_STATE_PAGE = 4


class PoolPlan:
    def __init__(self, config: EngineConfig, layout: PageLayout, context_length: int, chunk_tokens: int) -> None:
        self.layout = layout
        self.state_shape = state = _state_shape(config, layout)
        self.context_pages = -(-context_length // layout.page_size)
        self._config = config
        self._window_pages = state.most_pages(context_length, chunk_tokens) if state else 0

    @property
    def sequence_pages(self) -> int:
        """The smallest pool, in pages, that holds one full context."""
        return self.context_pages if self.layout.page_bytes else self._window_pages

    def pool_of(self, pages: int) -> PoolLayout:
        """The pool that `--max-total-tokens` of this many pages stands for."""
        config, layout = self._config, self.layout
        if self.state_shape is None:
            return PoolLayout(layout, pages)
        if not layout.page_bytes:  # no layer has full attention, so pages are empty and only index the prefix tree
            return PoolLayout(layout, _EMPTY_PAGES_PER_STATE_PAGE * pages + self.context_pages, pages)
        # Where memory is short, room for one whole context comes before room for many requests.
        ample_pages = pages - min(pages, self.context_pages) * (1 - _FIRST_CONTEXT_WEIGHT)
        if self.state_shape.is_recurrent:
            even_share = _RECURRENT_BYTES_PER_PAGE_BYTE * ample_pages * layout.page_bytes / layout.state_bytes
            wanted = config.max_mamba_cache_size or max(even_share, _LEAST_RECURRENT_STATES)
        elif config.swa_full_tokens_ratio:
            wanted = max(config.swa_full_tokens_ratio * pages, self._window_pages)
        else:
            wanted = max(_WINDOW_PAGES_PER_PAGE * ample_pages, _LEAST_WINDOWS * self._window_pages)
        return PoolLayout(layout, pages, min(int(wanted), pages))


def page_layout(config: EngineConfig, checkpoint: Checkpoint) -> PageLayout:
    recurrent_dtype = config.mamba_ssm_dtype or "float32"
    if config.kv_dtype == "int8" and max(getattr(state, "head_dim", 0) for state in checkpoint.layer_states) > 256:
        raise SetupError("--kv-cache-dtype int8 is for heads of up to 256 dimensions; leave it out")
    return PageLayout(checkpoint.layer_states, config.page_size, config.kv_dtype, recurrent_dtype)


def _state_shape(config: EngineConfig, layout: PageLayout) -> StateShape | None:
    reaches = [reach for state in layout.layers if (reach := reach_tokens(state)) is not None]
    recurrent_layers = sum(isinstance(state, RecurrentState) for state in layout.layers)
    for field, applies, layers in (
        ("mamba_ssm_dtype", recurrent_layers, "recurrent layers"),
        ("max_mamba_cache_size", recurrent_layers, "recurrent layers"),
        ("swa_full_tokens_ratio", recurrent_layers < len(reaches) < len(layout.layers), "windowed and full layers"),
    ):
        if getattr(config, field) is not None and not applies:
            raise SetupError(f"{flag_name(field)} does nothing for this model; it is for those with {layers}")
    return StateShape(layout.page_size, max(reaches), recurrent_layers == len(reaches)) if reaches else None
