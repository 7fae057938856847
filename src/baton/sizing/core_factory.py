"""Builds a core from flags and sizes, for real workers and for the capacity planner alike."""

from baton.config import EngineConfig
from baton.core.pages import PagePool
from baton.core.scheduler import SchedulerLimits
from baton.core.state_pages import StatePool
from baton.core.tiers import Tiers
from baton.core.worker import Core
from baton.sizing.sizes import Sizes


def steps_in_flight(config: EngineConfig, sizes: Sizes) -> int:
    return 1 if config.disable_overlap_schedule else max(sizes.parallelism.pipeline, 2)


def make_core(config: EngineConfig, sizes: Sizes, vocab_size: int) -> Core:
    limits = SchedulerLimits(
        sizes.max_running_requests,
        sizes.chunk_tokens,
        steps_in_flight(config, sizes),
        config.schedule_policy,
        is_pipelined=sizes.parallelism.pipeline > 1,
        max_adapters=config.max_loras_per_batch,
        has_whole_prompts=sizes.has_whole_prompts,
    )
    states = StatePool(sizes.state_shape, sizes.pool.state_count) if sizes.state_shape else None
    is_caching = not (config.disable_radix_cache or sizes.has_whole_prompts)
    pool = PagePool(sizes.pool.page_count, config.page_size, caching=is_caching, states=states)
    tiers = Tiers(pool, None) if config.enable_hierarchical_cache else None  # the role sets the policy
    return Core(pool, limits, vocab_size, tiers)
