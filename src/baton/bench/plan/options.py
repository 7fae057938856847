"""The flags of `baton plan` that are its own."""

from typing import Annotated

from msgspec import Meta, Struct


class PlanOptions(Struct, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=1, le=256, description="how many to share among the roles")]
    workers_per_host: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        Meta(description="(default: one for each GPU; or all if there is a core for each, and otherwise 1)"),
    ] = None
    link_gbps: Annotated[float, Meta(ge=1e-3, le=1e6, description="gigabits a second at which KV moves")] = 25.0
    measure_seconds: Annotated[float, Meta(gt=0, le=3600, description="about how long to time steps for")] = 15.0
    sample_tokens: Annotated[
        int, Meta(ge=1, le=10**9, description="simulate the trace until its answers have about this many")
    ] = 40_000
