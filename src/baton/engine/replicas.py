"""Puts a core, a loop, peers and tiers together for each replica of a worker."""

from collections.abc import Callable
from functools import partial

from baton.core.step import StepPlan
from baton.engine.disagg.connector import PeerConnector
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.disagg.peers import Peers
from baton.engine.hicache.controller import CacheController
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.ranks.dispatch import Dispatcher, LockstepDispatcher
from baton.engine.ranks.executor import Executor, RankHandle
from baton.sizing.core_factory import make_core, steps_in_flight


def make_loops(model: LoadedModel, executor: Executor, settings: PeerSettings) -> list[EngineLoop]:
    config, sizes, parallelism = model.config, model.sizes, model.sizes.parallelism
    connector = PeerConnector(executor.handles[0].kv_transfer.handshaker, settings)

    def make_loop(handles: list[RankHandle], submit: Callable[[StepPlan], None]) -> EngineLoop:
        core = make_core(config, sizes, model.checkpoint.vocab_size)
        peers = partial(Peers, core, [handle.kv_transfer for handle in handles], connector, settings.is_supervised)
        loop = EngineLoop(core, submit, peers, config.watchdog_timeout, executor.leader.fail, executor.tracer)
        if tiers := core.tiers:
            rank_caches, policy = [handle.rank_cache for handle in handles], config.hicache_storage_prefetch_policy
            loop.cache_controller = CacheController(
                tiers,
                rank_caches,
                sizes.layout,
                policy,
                lambda: bool(loop.request_ids),
                loop.advance_soon,
                executor.leader.fail,
            )
            loop.peers.on_other_numerics = loop.cache_controller.note_other_numerics
        return loop

    replicas = [executor.replica(number) for number in range(parallelism.data)]
    ranks = [[handle.rank for handle in handles] for handles in replicas]
    steps = (
        LockstepDispatcher(ranks, steps_in_flight(config, sizes)) if parallelism.shares_experts else Dispatcher(ranks)
    )
    loops = [make_loop(handles, partial(steps.submit, number)) for number, handles in enumerate(replicas)]
    steps.listeners = {number: loop.advance for number, loop in enumerate(loops)}
    model.grammars.listeners += [loop.advance_soon for loop in loops]
    loops[0].on_stop += [model.grammars.close, model.pictures.close]  # all loops stop together
    executor.leader.on_results = steps.finish
    return loops
