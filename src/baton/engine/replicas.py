"""Builds the engine loop of each data-parallel replica, with its core, peers and cache controller."""

from functools import partial

from baton.engine.disagg.connector import PeerConnector
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.disagg.peers import Peers
from baton.engine.disagg.transfer_metrics import TransferMetrics
from baton.engine.draft_runner import DraftRunner
from baton.engine.hicache.controller import CacheController
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.ranks.dispatch import Dispatcher, LockstepDispatcher
from baton.engine.ranks.executor import Executor
from baton.engine.ranks.leader import OnResults
from baton.runtime.notifier import Notifier
from baton.sizing.core_factory import make_core, steps_in_flight


def make_dispatcher(model: LoadedModel, executor: Executor, on_results: OnResults) -> Dispatcher:
    parallelism = model.sizes.parallelism
    ranks = [executor.replica(number) for number in range(parallelism.data)]
    if parallelism.shares_experts:
        return LockstepDispatcher(ranks, on_results, steps_in_flight(model.config, model.sizes))
    return Dispatcher(ranks, on_results)


def make_loops(
    model: LoadedModel,
    executor: Executor,
    dispatcher: Dispatcher,
    draft_runners: list[DraftRunner],
    settings: PeerSettings,
    transfer_metrics: TransferMetrics,
    progress: Notifier,
) -> list[EngineLoop]:
    config, sizes, on_failure = model.config, model.sizes, executor.leader.fail
    connector = PeerConnector(executor.handles[0].kv_transfer.handshaker, settings)

    def make_loop(replica: int) -> EngineLoop:
        def on_event() -> None:
            loop.advance_soon()

        core = make_core(config, sizes, model.checkpoint.vocab_size, model.checkpoint)
        handles = executor.replica(replica)
        cache_controller = None
        if core.tiers:
            cache_controller = CacheController(
                core.tiers,
                [handle.rank_cache for handle in handles],
                sizes.layout,
                config.hicache_storage_prefetch_policy,
                progress,
                has_requests=lambda: bool(loop.request_ids),
                on_event=on_event,
                on_failure=on_failure,
            )
        peers = Peers(
            core,
            [handle.kv_transfer for handle in handles],
            connector,
            settings.is_supervised,
            on_event=on_event,
            on_sent=transfer_metrics.observe,
            on_other_numerics=cache_controller.note_other_numerics if cache_controller else lambda: None,
        )
        loop: EngineLoop = EngineLoop(
            core,
            peers,
            cache_controller,
            submit=partial(dispatcher.submit, replica),
            submit_masks=partial(dispatcher.submit_masks, replica),
            draft_runner=draft_runners[replica] if draft_runners else None,
            watchdog_s=config.watchdog_timeout,
            on_failure=on_failure,
            progress=progress,
            tracer=executor.tracer,
        )
        return loop

    return [make_loop(replica) for replica in range(sizes.parallelism.data)]
