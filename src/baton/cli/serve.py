"""Run one worker."""

import argparse
import asyncio
import logging
import os
import socket
import sys
from typing import TYPE_CHECKING

from baton import net
from baton.cli.flags import add_config_flags, read_config
from baton.cli.service import run_until_signalled, start_logging
from baton.cluster.process import exit_with_parent
from baton.config import EngineConfig, RoleConfig, ServerConfig
from baton.errors import SetupError

if TYPE_CHECKING:
    from baton.engine.model import LoadedModel

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, "model", EngineConfig)
    add_config_flags(parser, "role", RoleConfig)
    add_config_flags(parser, "server", ServerConfig, port=30000)
    parser.add_argument("--supervised-socket", type=int, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    config, role, server = (
        read_config(arguments, EngineConfig),
        read_config(arguments, RoleConfig),
        read_config(arguments, ServerConfig),
    )
    start_logging(server.log_level, role.role)
    if arguments.supervised_socket is None:
        _run(config, role, net.bind(server.host, server.port), is_supervised=False)
        return
    exit_with_parent()
    try:
        _run(config, role, socket.socket(fileno=arguments.supervised_socket), is_supervised=True)
    except SetupError as error:
        print(error)  # `baton up` reports it, once for all of its workers
        sys.exit(1)


def _run(config: EngineConfig, role: RoleConfig, sock: socket.socket, *, is_supervised: bool) -> None:
    from baton.engine.model import load_model

    model = load_model(config, memory_is_allotted=is_supervised)
    run_until_signalled(_serve(model, role, sock, logging.DEBUG if is_supervised else logging.INFO))


async def _serve(model: "LoadedModel", role: RoleConfig, sock: socket.socket, ready_log_level: int) -> None:
    from baton import web
    from baton.api.app import worker_app
    from baton.engine.worker import Worker

    worker = Worker(model, role)
    async with worker.running(sock.getsockname()[0]), web.serving(worker_app(worker), sock):
        logger.log(
            ready_log_level,
            "serving %s at %s (%s, %d threads, KV for %d tokens)",
            *(model.config.model_name, net.local_url(sock), model.runner.numerics_id),
            *(model.sizes.threads, model.sizes.pool_tokens),
        )
        try:
            logger.error("%s", await asyncio.shield(worker.loop.stopped))
        finally:
            worker.loop.stop("the worker is shutting down")  # before the server, so that clients hear why
    os._exit(1)  # the step may still be running, and an orderly exit would wait for it
