"""A worker's core, without the loop and the tiers that it has when it serves."""

from baton.config import EngineConfig
from baton.core.pages import PagePool
from baton.core.scheduler import Limits
from baton.core.tails import TailPool
from baton.core.worker import Core
from baton.engine.sizing import Sizes


def make_core(config: EngineConfig, sizes: Sizes, vocab_size: int) -> Core:
    tails = TailPool(sizes.tail_shape, sizes.pool.tail_count) if sizes.tail_shape else None
    pool = PagePool(sizes.pool.page_count, config.page_size, caching=not config.disable_radix_cache, tails=tails)
    limits = Limits(sizes.max_running_requests, sizes.chunk_tokens, steps_in_flight=2, policy=config.schedule_policy)
    return Core(pool, limits, vocab_size)
