"""Run one worker."""

import argparse
import socket
import sys
from functools import partial
from importlib.util import find_spec

from baton import net
from baton.cli.flags import add_config_flags, add_server_flags, read_config
from baton.cli.service import run_until_signalled, start_logging
from baton.cluster.process import exit_with_parent
from baton.config import AccessConfig, EngineConfig, RoleConfig, ServerConfig, SessionConfig, TransferConfig
from baton.errors import SetupError


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, "model", EngineConfig)
    add_config_flags(parser, "role", RoleConfig)
    add_config_flags(parser, "transfer", TransferConfig)
    add_server_flags(parser, port=30000)
    parser.add_argument(
        "--grpc-mode", action="store_true", help="serve SGLang's gRPC service on the port, and not HTTP"
    )
    parser.add_argument("--supervised-socket", type=int, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    server = read_config(arguments, ServerConfig)
    if arguments.grpc_mode and find_spec("smg_grpc_proto") is None:
        raise SetupError('--grpc-mode needs the grpc extra; in a clone of Baton, run: pip install ".[grpc]"')
    if arguments.supervised_socket is None:
        _serve(arguments, net.bind(server.host, server.port), is_supervised=False)
        return
    exit_with_parent()
    try:
        _serve(arguments, socket.socket(fileno=arguments.supervised_socket), is_supervised=True)
    except SetupError as error:
        print(error)  # `baton up` reports it, once for all of its workers
        sys.exit(1)


def _serve(arguments: argparse.Namespace, sock: socket.socket, *, is_supervised: bool) -> None:
    from baton.api.server import serve
    from baton.engine.model import load_model
    from baton.engine.peers import PeerSettings

    role, access, sessions = (
        read_config(arguments, RoleConfig),
        read_config(arguments, AccessConfig),
        read_config(arguments, SessionConfig),
    )
    start_logging(arguments.log_level, role.role)
    transfer = read_config(arguments, TransferConfig)
    peers = PeerSettings(sock.getsockname()[0], role, transfer, access.cluster_key, is_supervised)
    peers.check(role.role)
    config = read_config(arguments, EngineConfig)
    model = load_model(config, memory_is_allotted=is_supervised, shares_pool=peers.shares_pool)
    options = {"drain_timeout_s": arguments.drain_timeout, "grpc": arguments.grpc_mode, "is_quiet": is_supervised}
    run_until_signalled(partial(serve, model, peers, access, sessions, sock, **options))
