"""Loads and unloads a worker's LoRA adapters."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from baton.engine.model import LoadedModel
from baton.engine.ranks.team import Team


class Adapters:
    def __init__(
        self, model: LoadedModel, team: Team, standstill: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        self._model = model
        self._team = team
        self._standstill = standstill

    async def load_given(self) -> None:
        """Those of --lora-paths."""
