"""Speculative decoding's flags, and the draft model's share of the memory."""

import logging

from msgspec.structs import replace

from baton.checkpoint.checkpoint import Checkpoint, open_checkpoint
from baton.config import EngineConfig
from baton.errors import SetupError
from baton.layout import PoolLayout, RecurrentState, uses_state_pages
from baton.sizing.model_files import generates
from baton.sizing.pool_plan import PoolPlan, page_layout

logger = logging.getLogger(__name__)

DRAFT_TOKENS = 16  # the default of --speculative-num-draft-tokens


class DraftPlan:
    """The draft model. Its KV pool holds as many tokens as the served model's."""

    def __init__(self, config: EngineConfig, path: str, context_tokens: int, chunk_tokens: int) -> None:
        is_itself = path == config.model_path
        load_format = config.load_format if is_itself or config.load_format == "dummy" else "auto"
        self.checkpoint = open_checkpoint(
            path, load_format, config.revision if is_itself else None, download_dir=config.download_dir
        )
        if self.checkpoint.pooling_model or not can_rewind(self.checkpoint):
            raise SetupError(f"{path} cannot be a draft model; choose a small generative model of the same family")
        quantization = config.speculative_draft_model_quantization or config.quantization
        self.config = replace(
            config,
            nnodes=1,  # it runs whole, beside the scheduler
            quantization=None if quantization == "unquant" else quantization,
            **dict.fromkeys(("mamba_ssm_dtype", "max_mamba_cache_size", "swa_full_tokens_ratio")),
        )
        self.context_tokens = min(context_tokens, self.checkpoint.context_length)
        layout = page_layout(self.config, self.checkpoint)
        self._plan = PoolPlan(self.config, layout, self.context_tokens, chunk_tokens)
        self.state_shape = self._plan.state_shape
        self.layout = layout

    def pool_of(self, pages: int) -> PoolLayout:
        return self._plan.pool_of(pages)


def as_served(config: EngineConfig, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its draft head, if a worker with this resolved config uses one."""
    algorithm = config.speculative_algorithm
    is_default = algorithm == "auto" and not config.speculative_draft_model_path and checkpoint.stores_draft_head
    if checkpoint.model.draft_head or not ((is_default or algorithm == "NEXTN") and speculates(config, checkpoint)):
        return checkpoint
    try:
        return checkpoint.with_draft_head()
    except SetupError as error:
        if is_default:
            logger.warning("the checkpoint's draft head is not used: %s", error)
            return checkpoint
        raise SetupError(
            f"--speculative-algorithm NEXTN needs a draft head, which {config.model_path} lacks; "
            f"leave out the flag. {error}"
        ) from None


def plan_draft(
    config: EngineConfig, checkpoint: Checkpoint, context_tokens: int, chunk_tokens: int
) -> DraftPlan | None:
    """Checks the flags of speculation. None if there is no draft model."""
    algorithm, path = config.speculative_algorithm, config.speculative_draft_model_path
    if (algorithm == "STANDALONE") != bool(path) and algorithm != "auto":
        raise SetupError("--speculative-algorithm STANDALONE and --speculative-draft-model-path go together")
    if config.speculative_draft_model_quantization and not path:
        raise SetupError("--speculative-draft-model-quantization does nothing without --speculative-draft-model-path")
    if config.speculative_num_steps and not (path or checkpoint.model.draft_head):
        raise SetupError("--speculative-num-steps does nothing without a draft head or --speculative-draft-model-path")
    is_named = algorithm in ("NGRAM", "NEXTN")
    if not speculates(config, checkpoint) and (path or is_named or config.speculative_num_draft_tokens):
        raise SetupError("speculation is off for this model, backend or --speculative-algorithm; leave out its flags")
    return DraftPlan(config, path, context_tokens, chunk_tokens) if path else None


def speculates(config: EngineConfig, checkpoint: Checkpoint) -> bool:
    """The torch backend speculates only if it is asked to, since its results depend on a step's shape."""
    is_asked = config.speculative_algorithm != "auto" or bool(config.speculative_draft_model_path)
    is_wanted = config.speculative_algorithm != "NONE" and (is_asked or config.backend != "torch")
    return is_wanted and generates(config, checkpoint) and can_rewind(checkpoint)


def can_rewind(checkpoint: Checkpoint) -> bool:
    """A state page is rewound either as a window or as a recurrent state, and so cannot hold both."""
    return len({isinstance(each, RecurrentState) for each in checkpoint.layer_states if uses_state_pages(each)}) < 2
