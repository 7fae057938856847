"""Routes for profiling, and for recording the distribution of tokens over MoE experts."""

from typing import Annotated

from aiohttp import web as aiohttp_web
from aiohttp.typedefs import Handler
from msgspec import Meta

from baton.api.params import Name, RequestBody, Unsupported
from baton.api.service import Service
from baton.backends.runner import Activity, ProfileOptions
from baton.engine.worker import Worker
from baton.http import web

_MAX_STEPS = 2**31


class ProfileBody(RequestBody, kw_only=True):
    output_dir: Annotated[str, Meta(max_length=4096)] | None = None
    profile_id: Name | None = None
    start_step: Annotated[int, Meta(ge=0, le=_MAX_STEPS)] | None = None
    num_steps: Annotated[int, Meta(ge=1, le=_MAX_STEPS)] | None = None
    activities: Annotated[list[Activity], Meta(max_length=3)] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_by_stage: Unsupported = None
    profile_stages: Unsupported = None
    profile_prefix: Unsupported = None
    merge_profiles: Unsupported = None


async def start_profile(worker: Worker, body: ProfileBody) -> None:
    name = f"{worker.role}-{worker.instance_id[:8]}"
    activities = tuple(body.activities or ProfileOptions.activities)
    options = ProfileOptions(activities, bool(body.with_stack), bool(body.record_shapes))
    await worker.profiler.start_profile(
        options, body.output_dir, body.profile_id, body.start_step, body.num_steps, worker_name=name
    )


def handlers(service: Service) -> dict[str, Handler]:
    profiler = service.worker.profiler

    async def start(request: aiohttp_web.Request) -> aiohttp_web.Response:
        await start_profile(service.worker, web.parse(await web.read_body(request) or b"{}", ProfileBody))
        return aiohttp_web.Response(text="Start profiling.\n")

    async def stop(request: aiohttp_web.Request) -> aiohttp_web.Response:
        traces = await profiler.stop_profile()
        return aiohttp_web.Response(text="".join(f"{line}\n" for line in ["Stop profiling.", *traces]))

    async def start_record(request: aiohttp_web.Request) -> aiohttp_web.Response:
        await profiler.start_expert_record()
        return aiohttp_web.Response(text="Start recording the expert distribution.\n")

    async def stop_record(request: aiohttp_web.Request) -> aiohttp_web.Response:
        await profiler.stop_expert_record()
        return aiohttp_web.Response(text="Stop recording the expert distribution.\n")

    async def dump_record(request: aiohttp_web.Request) -> aiohttp_web.Response:
        return web.json_response(await profiler.dump_expert_record())

    return {
        "/start_profile": start,
        "/stop_profile": stop,
        "/start_expert_distribution_record": start_record,
        "/stop_expert_distribution_record": stop_record,
        "/dump_expert_distribution_record": dump_record,
    }
