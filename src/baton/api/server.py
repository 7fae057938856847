"""Runs a worker behind an HTTP or gRPC server."""

import asyncio
import gc
import logging
import socket
from contextlib import AsyncExitStack

from msgspec.structs import replace

from baton.api.app import worker_routes
from baton.api.service import Service
from baton.checkpoint.checkpoint import Checkpoint
from baton.config import AccessConfig, EngineConfig, SessionConfig
from baton.engine.disagg.peer_settings import PeerSettings
from baton.engine.worker import open_worker
from baton.http import server
from baton.http.access import AccessControl
from baton.http.routes import make_app
from baton.http.sessions import SessionStore
from baton.http.stored_responses import ResponseStore
from baton.runtime import net
from baton.runtime.logs import exit_now
from baton.runtime.tasks import cancelled_by
from baton.runtime.tls import Tls

logger = logging.getLogger(__name__)


async def serve(
    config: EngineConfig,
    checkpoint: Checkpoint,
    peers: PeerSettings,
    access: AccessConfig,
    sessions: SessionConfig,
    sock: socket.socket,
    terminated: asyncio.Event,
    *,
    drain_timeout_s: float,
    grpc: bool,
    tls: Tls | None,
) -> None:
    """Serve until cancelled, or until `terminated` and drained. If the engine fails, end the process."""
    host, url = sock.getsockname()[0], net.local_url(sock, bool(tls))
    config = replace(config, cache_salt_from_api_key=access.salts_cache(config.cache_salt_from_api_key))
    async with AsyncExitStack() as stack:
        with cancelled_by(terminated):  # there is nothing to drain yet
            worker = await stack.enter_async_context(open_worker(config, checkpoint, peers))
        service, guard = (
            Service(worker, SessionStore(sessions)),
            AccessControl(access, host, config.cache_salt_from_api_key),
        )
        if grpc:
            from baton.api.grpc import servicer

            front_end, url = servicer.serving(service, guard, sock, tls), url.replace("http", "grpc", 1)
        else:
            front_end = server.serving(make_app(worker_routes(service, ResponseStore(sessions)), guard), sock, tls)
        gc.freeze()  # or each full collection would walk the model's description, and pause all streams
        async with front_end:
            sizes = worker.model.sizes
            numerics = " on ".join(filter(None, [worker.hello.numerics_id, worker.instruction_set]))
            logger.log(
                logging.DEBUG if peers.is_supervised else logging.INFO,
                "serving %s at %s (%s, %d threads, KV for %d tokens)",
                *(config.model_name, url, numerics, sizes.threads, sizes.pool_tokens),
            )
            leaving = asyncio.create_task(_drain_when(terminated, service, drain_timeout_s))
            try:
                await asyncio.wait([leaving, worker.stopped], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
                if has_failed := worker.stopped.done():
                    logger.error("%s", worker.stopped.result())
            finally:
                leaving.cancel()
                worker.stop("the worker is shutting down")  # before the server, so that clients hear why
        if has_failed:
            exit_now(1)  # the step may still be running, and an orderly exit would wait for it


async def _drain_when(terminated: asyncio.Event, service: Service, timeout_s: float) -> None:
    await terminated.wait()
    await service.drain.finish(timeout_s)
