"""One rank's adapters."""

from collections.abc import Callable

from baton.backends import Runner
from baton.layout.parallel import Shard
from baton.models.checkpoint import Checkpoint


class Rack:
    def __init__(self, shard: Shard, checkpoint: Checkpoint, runner: Callable[[], Runner]) -> None:
        self._shard = shard
        self._checkpoint = checkpoint
        self._runner = runner
