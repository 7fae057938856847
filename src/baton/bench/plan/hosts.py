"""Where the workers would run, and so which cores each would have."""

from dataclasses import dataclass

from baton.backends.cpu.host_memory import SLOTS
from baton.config import EngineConfig
from baton.errors import SetupError


@dataclass(frozen=True)
class Hosts:
    """This host, or several like it."""

    workers: int
    workers_per_host: int
    cores: int
    config: EngineConfig  # resolved

    @classmethod
    def of(cls, config: EngineConfig, workers: int, workers_per_host: int | None, cores: int, gpus: int) -> "Hosts":
        if config.device == "cuda":
            if (per_host := workers_per_host or gpus) > gpus:
                raise SetupError(
                    f"each worker is planned with a GPU of its own; pass --workers-per-host {gpus} or less"
                )
        else:
            per_host = workers_per_host or (workers if workers <= min(max(cores, 2), SLOTS) else 1)
            if workers > per_host > cores:
                raise SetupError(f"on Ray each worker reserves a core; pass --workers-per-host {cores} or less")
        return cls(workers, min(per_host, workers), cores, config)

    @property
    def count(self) -> int:
        return -(-self.workers // self.workers_per_host)

    @property
    def shared_cores(self) -> int | None:
        """Only native workers lend their cores, and on Ray each keeps to those that it has reserved."""
        return self.cores if self.config.backend == "cpu" and self.count == 1 else None

    @property
    def threads(self) -> int | None:
        """What --threads must be, if the default will not do."""
        is_fenced = self.config.device == "cpu" and self.count > 1
        return self.config.threads or (self.cores // self.workers_per_host if is_fenced else None)

    def thread_counts(self, most: int) -> list[int]:
        """The thread counts to measure: a worker alone, beside one busy worker, and beside all the others."""
        busy_counts = {min(2, self.workers), self.workers} if self.shared_cores else set()
        return sorted({most} | {min(max(self.cores // busy, 1), most) for busy in busy_counts if busy > 1})

    def __str__(self) -> str:
        if self.shared_cores:
            return f"The router and the workers share this host's {self.cores} cores, and busy workers divide them."
        own = "a GPU" if self.config.device == "cuda" else f"its share of the {self.cores} cores"
        where = "this host" if self.count == 1 else f"{self.count} hosts like this one"
        return f"The workers are on {where}, {self.workers_per_host} to a host, and each has {own} to itself."
