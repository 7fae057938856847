"""Speculative decoding's flags, and the draft model's share of the memory."""

from msgspec.structs import replace

from baton.checkpoint.checkpoint import Checkpoint, open_checkpoint
from baton.config import EngineConfig, flag_name
from baton.errors import SetupError
from baton.layout import PoolLayout, RecurrentState, reach_tokens
from baton.sizing.pool_plan import PoolPlan, page_layout

_DRAFT_MODEL_FIELDS = ("speculative_draft_model_quantization", "speculative_num_steps")


class DraftPlan:
    """The draft model. Its KV pool holds as many tokens as the served model's."""

    def __init__(self, config: EngineConfig, path: str, context_tokens: int, chunk_tokens: int) -> None:
        is_itself = path == config.model_path
        load_format = config.load_format if is_itself or config.load_format == "dummy" else "auto"
        self.checkpoint = open_checkpoint(path, load_format, config.revision if is_itself else None)
        if self.checkpoint.pooling_model or not can_rewind(self.checkpoint):
            raise SetupError(f"{path} cannot be a draft model; choose a small generative model of the same family")
        quantization = config.speculative_draft_model_quantization or config.quantization
        self.config = replace(
            config,
            quantization=None if quantization == "unquant" else quantization,
            **dict.fromkeys(("mamba_ssm_dtype", "max_mamba_cache_size", "swa_full_tokens_ratio")),
        )
        self.context_tokens = min(context_tokens, self.checkpoint.context_length)
        layout = page_layout(self.config, self.checkpoint)
        self._plan = PoolPlan(self.config, layout, self.context_tokens, chunk_tokens)
        self.state_shape = self._plan.state_shape

    def pool_of(self, pages: int) -> PoolLayout:
        return self._plan.pool_of(pages)


def plan_draft(
    config: EngineConfig, checkpoint: Checkpoint, context_tokens: int, chunk_tokens: int
) -> DraftPlan | None:
    """Checks the flags of speculation. None if there is no draft model."""
    algorithm, path = config.speculative_algorithm, config.speculative_draft_model_path
    if (algorithm == "STANDALONE") != bool(path) and algorithm != "auto":
        raise SetupError("--speculative-algorithm STANDALONE and --speculative-draft-model-path go together")
    for field in _DRAFT_MODEL_FIELDS:
        if getattr(config, field) is not None and not path:
            raise SetupError(f"{flag_name(field)} does nothing without --speculative-draft-model-path")
    if not speculates(config, checkpoint) and (path or algorithm == "NGRAM" or config.speculative_num_draft_tokens):
        raise SetupError("speculation is off for this model, backend or --speculative-algorithm; leave out its flags")
    return DraftPlan(config, path, context_tokens, chunk_tokens) if path else None


def speculates(config: EngineConfig, checkpoint: Checkpoint) -> bool:
    """PyTorch's results depend on a step's shape, so there it is on only if it is asked for."""
    is_asked = config.speculative_algorithm != "auto" or bool(config.speculative_draft_model_path)
    generates = not (config.is_embedding or checkpoint.pooling_model)
    is_wanted = config.speculative_algorithm != "NONE" and (is_asked or config.backend != "torch")
    return is_wanted and generates and can_rewind(checkpoint)


def can_rewind(checkpoint: Checkpoint) -> bool:
    """A state page is rewound either as a window or as a recurrent state, and so cannot hold both."""
    return (
        len({isinstance(each, RecurrentState) for each in checkpoint.layer_states if reach_tokens(each) is not None})
        < 2
    )
