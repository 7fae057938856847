"""A worker behind a listening socket."""

import asyncio
import logging
import os
import socket

from baton import net, web
from baton.api.app import worker_routes
from baton.api.service import Service
from baton.config import AccessConfig, SessionConfig
from baton.engine.model import LoadedModel
from baton.engine.peers import PeerSettings
from baton.engine.worker import Worker
from baton.routes import Guard, make_app
from baton.sessions import Sessions

logger = logging.getLogger(__name__)


async def serve(
    model: LoadedModel,
    peers: PeerSettings,
    access: AccessConfig,
    sessions: SessionConfig,
    sock: socket.socket,
    terminated: asyncio.Event,
    *,
    drain_timeout_s: float,
    grpc: bool,
    is_quiet: bool,
) -> None:
    """Serve until cancelled, or until `terminated` and drained. If the engine fails, end the process."""
    host, url = sock.getsockname()[0], net.local_url(sock)
    worker = Worker(model, peers)
    service, guard = Service(worker, Sessions(sessions)), Guard(access, host)
    if grpc:
        from baton.api import grpc_service

        front_end, url = grpc_service.serving(service, guard, sock), url.replace("http", "grpc", 1)
    else:
        front_end = web.serving(make_app(worker_routes(service), guard), sock)
    async with worker.running(), front_end:
        logger.log(
            logging.DEBUG if is_quiet else logging.INFO,
            "serving %s at %s (%s, %d threads, KV for %d tokens)",
            *(model.config.model_name, url, model.runner.numerics_id, model.sizes.threads, model.sizes.pool_tokens),
        )
        leaving = asyncio.create_task(_drain_when(terminated, service, drain_timeout_s))
        try:
            await asyncio.wait([leaving, worker.loop.stopped], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if has_failed := worker.loop.stopped.done():
                logger.error("%s", worker.loop.stopped.result())
        finally:
            leaving.cancel()
            worker.loop.stop("the worker is shutting down")  # before the server, so that clients hear why
    if has_failed:
        os._exit(1)  # the step may still be running, and an orderly exit would wait for it


async def _drain_when(terminated: asyncio.Event, service: Service, timeout_s: float) -> None:
    await terminated.wait()
    await service.drain.finish(timeout_s)
