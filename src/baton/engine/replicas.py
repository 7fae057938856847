"""Puts a core, a loop, peers and tiers together for each replica of a worker."""

from collections.abc import Callable
from functools import partial

from baton.core.step import StepPlan
from baton.engine.copier import Copier
from baton.engine.cores import make_core, steps_in_flight
from baton.engine.dialler import Dialler
from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.peer_settings import PeerSettings
from baton.engine.peers import Peers
from baton.engine.ranks.steps import Lockstep, Steps
from baton.engine.ranks.team import Member, Team


def make_loops(model: LoadedModel, team: Team, settings: PeerSettings) -> list[EngineLoop]:
    config, sizes, parallelism = model.config, model.sizes, model.sizes.parallelism
    dialler = Dialler(team.members[0].mover.linker, settings)

    def make_loop(members: list[Member], submit: Callable[[StepPlan], None]) -> EngineLoop:
        core = make_core(config, sizes, model.checkpoint.vocab_size)
        peers = partial(Peers, core, [member.mover for member in members], dialler, settings.is_supervised)
        loop = EngineLoop(core, submit, peers, config.watchdog_timeout, team.desk.fail, team.tracer)
        if tiers := core.tiers:
            shelves, policy = [member.shelf for member in members], config.hicache_storage_prefetch_policy
            loop.copier = Copier(
                tiers, shelves, sizes.layout, policy, lambda: bool(loop.request_ids), loop.advance_soon, team.desk.fail
            )
            loop.peers.on_other_numerics = loop.copier.note_other_numerics
        return loop

    replicas = [team.replica(number) for number in range(parallelism.data)]
    ranks = [[member.rank for member in members] for members in replicas]
    steps = Lockstep(ranks, steps_in_flight(config, sizes)) if parallelism.shares_experts else Steps(ranks)
    loops = [make_loop(members, partial(steps.submit, number)) for number, members in enumerate(replicas)]
    steps.listeners = {number: loop.advance for number, loop in enumerate(loops)}
    model.grammars.listeners += [loop.advance_soon for loop in loops]
    loops[0].on_stop += [model.grammars.close, model.pictures.close]  # all loops stop together
    team.desk.on_results = steps.finish
    return loops
