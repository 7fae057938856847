"""Builds a core from flags and sizes, for real workers and for the capacity planner alike."""

from dataclasses import replace

from baton.checkpoint.checkpoint import Checkpoint
from baton.config import EngineConfig
from baton.core.costs import StepCosts
from baton.core.pages import PagePool
from baton.core.scheduler import SchedulerLimits
from baton.core.speculation.draft_head import HeadDrafter
from baton.core.speculation.draft_model import DraftLimits, DraftModel
from baton.core.speculation.speculator import SpeculationLimits, Speculator
from baton.core.state_pages import StatePool
from baton.core.tiers import Tiers
from baton.core.worker import Core
from baton.sizing.cost_shape import cost_shape, step_bytes
from baton.sizing.draft import DRAFT_TOKENS, speculates
from baton.sizing.sizes import Sizes

_DRAFT_STEPS = 8


def steps_in_flight(config: EngineConfig, sizes: Sizes) -> int:
    return 1 if config.disable_overlap_schedule else max(sizes.parallelism.pipeline, 2)


def make_core(config: EngineConfig, sizes: Sizes, vocab_size: int, drafted: Checkpoint | None = None) -> Core:
    """It speculates only if it is given the checkpoint that is to be drafted for."""
    limits = SchedulerLimits(
        sizes.max_running_requests,
        sizes.chunk_tokens,
        steps_in_flight(config, sizes),
        config.schedule_policy,
        is_pipelined=sizes.parallelism.pipeline > 1,
        max_adapters=config.max_loras_per_batch,
        has_whole_prompts=sizes.has_whole_prompts,
        is_chunk_given=config.chunked_prefill_size is not None,
    )
    states = StatePool(sizes.state_shape, sizes.pool.state_count) if sizes.state_shape else None
    is_caching = not (config.disable_radix_cache or sizes.has_whole_prompts)
    pool = PagePool(sizes.pool.page_count, config.page_size, caching=is_caching, states=states)
    tiers = Tiers(pool, None) if config.enable_hierarchical_cache else None  # the role sets the policy
    costs = StepCosts(sizes.cost_shape)
    speculator = _make_speculator(config, sizes, drafted, pool, costs) if drafted else None
    return Core(pool, limits, vocab_size, tiers, speculator, costs)


def _make_speculator(
    config: EngineConfig, sizes: Sizes, checkpoint: Checkpoint, pool: PagePool, costs: StepCosts
) -> Speculator | None:
    if not speculates(config, checkpoint):
        return None
    limits = SpeculationLimits(
        checkpoint.vocab_size,
        sizes.max_rows,
        max_drafts=(config.speculative_num_draft_tokens or DRAFT_TOKENS) - 1,  # SGLang counts the known token too
        max_model_drafts=config.speculative_num_steps or _DRAFT_STEPS,
        model_costs=sizes.cost_shape,
        remembers_answers=not config.disable_radix_cache,
    )
    if checkpoint.model.draft_head:
        return Speculator(limits, costs, HeadDrafter(pool, checkpoint.vocab_size, sizes.max_rows))
    if (draft := sizes.draft) is None:
        return Speculator(limits, costs)
    layout = draft.pool_of(sizes.pool_tokens // config.page_size)
    states = StatePool(draft.state_shape, layout.state_count) if draft.state_shape else None
    pool = PagePool(layout.page_count, config.page_size, caching=not config.disable_radix_cache, states=states)
    draft_limits = DraftLimits(draft.checkpoint.vocab_size, draft.context_tokens, sizes.max_rows)
    share = step_bytes(draft.config, draft.checkpoint) / step_bytes(config, checkpoint)
    limits = replace(limits, model_costs=cost_shape(draft.config, draft.checkpoint, draft.layout), model_share=share)
    return Speculator(limits, costs, DraftModel(pool, draft_limits))
