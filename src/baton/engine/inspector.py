"""Profiles a worker's ranks, and records which experts they use."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from baton.engine.loop import EngineLoop
from baton.engine.model import LoadedModel
from baton.engine.ranks.team import Team


class Inspector:
    def __init__(
        self,
        model: LoadedModel,
        team: Team,
        loops: list[EngineLoop],
        standstill: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self._model = model
        self._team = team
        self._loops = loops
        self._standstill = standstill
