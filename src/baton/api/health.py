"""The health check that generates a token, for HTTP and gRPC alike."""

import asyncio
import uuid
from functools import partial

from baton.api import scoring
from baton.api.endpoints import SCORE_PROBE
from baton.api.routing_fields import RoutingFields
from baton.api.service import Prepare, Service
from baton.api.sglang import generate
from baton.errors import RequestError
from baton.http import web
from baton.runtime.tasks import ignore_failure

_TIMEOUT_S = 20
_POLL_S = 2  # after this long, other requests' tokens count too, since a busy worker is healthy


async def check_generation(service: Service) -> None:
    """Raises the reason if the worker computes nothing."""
    worker = service.worker
    service.check_health()
    if worker.stats()[0].is_paused:
        raise RequestError("generation is paused", status=503)

    def computed_tokens() -> int:
        return sum(stats.computed_tokens for stats in worker.stats())

    computed_before = computed_tokens()
    is_full = worker.request_count > worker.model.config.max_queued_requests  # so the probe might be refused
    probe = asyncio.create_task(asyncio.Event().wait() if is_full else _make_one_token(service))
    ignore_failure(probe)
    try:
        for _ in range(_TIMEOUT_S // _POLL_S):
            await asyncio.wait([probe], timeout=_POLL_S)
            if probe.done():
                probe.result()
                return
            if computed_tokens() != computed_before:
                return
    finally:
        probe.cancel()
    raise RequestError(f"nothing was computed for {_TIMEOUT_S} s", status=503)


async def _make_one_token(service: Service) -> None:
    body = generate.GenerateBody(input_ids=[0], sampling_params=generate.SamplingParams(max_new_tokens=1))
    prepare: Prepare = partial(generate.prepare, body)
    if not service.worker.model.generates:
        prepare = partial(scoring.prepare_score, web.convert(SCORE_PROBE, scoring.ScoreBody))
    fields = RoutingFields(log_metrics=False)
    async with service.run_call("health", uuid.uuid4().hex, fields, prepare, is_probe=True) as (_, tokens):
        await anext(tokens)
