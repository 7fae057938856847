"""Runs rounds of workloads, and summarizes them."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import median

from baton.bench.timed_request import TimedClient
from baton.bench.workloads import WORKLOADS, Round, warm_up
from baton.errors import RequestError, SetupError

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


@dataclass(frozen=True)
class Measurement:
    """One workload on one server."""

    workload: str
    url: str
    model: str
    requests: int
    figures: dict[str, float]  # medians over the rounds
    first_token_ms: dict[str, float]  # percentiles over all requests
    token_gap_ms: dict[str, float]


def measure(
    probes: Sequence[TimedClient], workloads: Sequence[str], rounds: int, on_round: Callable[[str], None]
) -> list[Measurement]:
    """Servers take turns within each round on the same prompts, so that a machine's drift falls on all alike."""
    measurements: list[Measurement] = []
    for workload in workloads:
        results: dict[TimedClient, list[Round]] = {probe: [] for probe in probes}
        for _ in range(rounds):
            seed = secrets.randbits(64)  # new in every run, or a second run would be served from the cache
            for probe in probes:
                try:
                    if not measurements and not results[probe]:
                        warm_up(probe, Random())
                    results[probe].append(WORKLOADS[workload](probe, Random(seed)))
                except RequestError as error:
                    raise SetupError(f"{workload} failed on {probe.url}: {error.message}") from None
                on_round(workload)
        measurements += [_summarise(workload, probe, results[probe]) for probe in probes]
    return measurements


def percentiles_ms(values_s: Sequence[float]) -> dict[str, float]:
    """By nearest rank, so each is a value that was seen."""
    ordered = sorted(values_s)
    return {
        name: 1000 * ordered[math.ceil(share * len(ordered)) - 1] for name, share in _PERCENTILES.items() if ordered
    }


def _summarise(workload: str, probe: TimedClient, rounds: Sequence[Round]) -> Measurement:
    timings = [timing for result in rounds for timing in result.timings]
    return Measurement(
        workload=workload,
        url=probe.url,
        model=probe.model,
        requests=len(timings),
        figures={name: median(result.figures[name] for result in rounds) for name in rounds[0].figures},
        first_token_ms=percentiles_ms([timing.first_token_s for timing in timings]),
        token_gap_ms=percentiles_ms([gap for timing in timings for gap in timing.gaps_s]),
    )
