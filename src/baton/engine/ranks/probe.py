"""Takes one rank's profiles, and counts its experts' tokens."""

from collections.abc import Callable

from baton.backends import Runner
from baton.config import EngineConfig
from baton.layout.parallel import Shard
from baton.tracing import Tracer


class Probe:
    def __init__(self, shard: Shard, config: EngineConfig, tracer: Tracer, runner: Callable[[], Runner]) -> None:
        self._shard = shard
        self._config = config
        self._tracer = tracer
        self._runner = runner
