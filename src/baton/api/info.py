"""Routes that describe a worker."""

import os
import time
from dataclasses import asdict

import msgspec
from aiohttp import web as aiohttp_web

from baton import __version__, web
from baton.engine.worker import Worker
from baton.errors import RequestError


class InfoRoutes:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._created = int(time.time())

    async def health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        stopped = self._worker.loop.stopped
        if stopped.done():
            raise RequestError(stopped.result(), status=503)
        return aiohttp_web.Response()

    async def models(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        model = self._worker.model
        card = {
            "id": model.config.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "root": model.config.model_name,
            "max_model_len": model.sizes.context_length,
        }
        return web.json_response({"object": "list", "data": [card]})

    async def server_info(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        worker, model, sizes = self._worker, self._worker.model, self._worker.model.sizes
        return web.json_response(
            {
                **msgspec.structs.asdict(model.config),
                "served_model_name": model.config.model_name,
                "threads": sizes.threads,
                "context_length": sizes.context_length,
                "max_total_tokens": sizes.pool_tokens,
                "max_total_num_tokens": sizes.pool_tokens,
                "max_running_requests": sizes.max_running_requests,
                "chunked_prefill_size": sizes.chunk_tokens,
                "disaggregation_mode": "null" if worker.role == "unified" else worker.role,
                "disaggregation_bootstrap_port": worker.bootstrap_port,
                "version": __version__,
                "pid": os.getpid(),
                "fingerprint": model.fingerprint,
                "numerics_id": model.runner.numerics_id,
                "internal_states": [asdict(worker.core.stats())],
            }
        )
