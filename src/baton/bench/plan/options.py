"""The flags of `baton plan` that are its own."""

from typing import Annotated

from msgspec import Meta, Struct


class PlanOptions(Struct, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=1, le=256, description="number of workers to divide among the roles")]
    workers_per_host: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        Meta(
            description="workers on each host (default: one for each GPU; or all if each has a core, and otherwise 1)"
        ),
    ] = None
    link_gbps: Annotated[float, Meta(ge=1e-3, le=1e6, description="KV transfer bandwidth in gigabits a second")] = 25.0
    measure_seconds: Annotated[float, Meta(gt=0, le=3600, description="seconds to spend timing steps")] = 15.0
    sample_tokens: Annotated[
        int, Meta(ge=1, le=10**9, description="simulate the trace up to about this many output tokens")
    ] = 40_000
