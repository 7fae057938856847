"""Serving an app on a socket."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from baton import net

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 1.0


@asynccontextmanager
async def serving(app: web.Application, sock: socket.socket) -> AsyncIterator[None]:
    """Serve `app` for the length of the block. A client that leaves cancels its handler."""
    net.listen(sock)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=_SHUTDOWN_GRACE_S
    )
    await runner.setup()
    try:
        await web.SockSite(runner, sock, backlog=socket.SOMAXCONN).start()
        yield
    finally:
        await runner.cleanup()


def extend_write_timeout(request: web.Request) -> None:
    """For a reply to a router, which reads only as fast as its own client does."""


# SGLang's routers try gRPC on every worker's HTTP port, which would log a traceback each time.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
