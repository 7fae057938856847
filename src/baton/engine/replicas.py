"""Puts a core, a loop, peers and tiers together for each replica of a worker."""

from collections.abc import Callable
from functools import partial

from baton.core.pages import PagePool
from baton.core.scheduler import Limits
from baton.core.step import StepPlan
from baton.core.tails import TailPool
from baton.core.tiers import Tiers
from baton.core.worker import Core
from baton.engine.copier import Copier
from baton.engine.dialler import Dialler
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.peer_settings import PeerSettings
from baton.engine.peers import Peers
from baton.engine.ranks.steps import Lockstep, Steps
from baton.engine.ranks.team import Member, Team


def make_loops(model: LoadedModel, team: Team, settings: PeerSettings) -> list[EngineLoop]:
    config, sizes, parallelism = model.config, model.sizes, model.sizes.parallelism
    steps_in_flight = 1 if config.disable_overlap_schedule else max(parallelism.pipeline, 2)
    limits = Limits(
        sizes.max_running_requests,
        sizes.chunk_tokens,
        steps_in_flight,
        config.schedule_policy,
        is_pipelined=parallelism.pipeline > 1,
        max_adapters=config.max_loras_per_batch,
    )
    dialler = Dialler(team.members[0].mover.linker, settings)

    def make_loop(members: list[Member], submit: Callable[[StepPlan], None]) -> EngineLoop:
        tails = TailPool(sizes.tail_shape, sizes.pool.tail_count) if sizes.tail_shape else None
        pool = PagePool(sizes.pool.page_count, config.page_size, caching=not config.disable_radix_cache, tails=tails)
        tiers = Tiers(pool, None) if config.enable_hierarchical_cache else None  # the role sets the policy
        core = Core(pool, limits, model.checkpoint.vocab_size, tiers)
        peers = partial(Peers, core, [member.mover for member in members], dialler, settings.is_supervised)
        loop = EngineLoop(core, submit, peers, config.watchdog_timeout, team.desk.fail, team.tracer)
        if tiers:
            shelves, policy = [member.shelf for member in members], config.hicache_storage_prefetch_policy
            loop.copier = Copier(
                tiers, shelves, sizes.layout, policy, lambda: bool(loop.request_ids), loop.advance_soon, team.desk.fail
            )
            loop.peers.on_other_numerics = loop.copier.note_other_numerics
        return loop

    replicas = [team.replica(number) for number in range(parallelism.data)]
    ranks = [[member.rank for member in members] for members in replicas]
    steps = Lockstep(ranks, steps_in_flight) if parallelism.shares_experts else Steps(ranks)
    loops = [make_loop(members, partial(steps.submit, number)) for number, members in enumerate(replicas)]
    steps.listeners = {number: loop.advance for number, loop in enumerate(loops)}
    team.desk.on_results = steps.finish
    return loops
