"""Run one worker."""

import argparse
import socket
import sys
from functools import partial
from importlib.util import find_spec

from baton.cli.flags import add_config_flags, add_model_flags, add_server_flags, read_access, read_config
from baton.cli.parser import CommandParser
from baton.cli.service import defer_garbage_collection, run_until_signalled, start_logging
from baton.cli.sglang_flags import COMMON, WORKER
from baton.config import AccessConfig, EngineConfig, RoleConfig, ServerConfig, SessionConfig, TransferConfig
from baton.errors import SetupError, install_hint
from baton.runtime import net
from baton.runtime.parent_watch import exit_with_parent
from baton.runtime.tls import load_tls

EXAMPLE = "baton serve ibm-granite/granite-4.0-350m --disaggregation-mode prefill"
USAGE = "MODEL [options]"


def add_flags(parser: CommandParser) -> None:
    parser.take_launch_lines(COMMON | WORKER)
    add_model_flags(parser)
    add_config_flags(parser, "prefill-decode disaggregation", RoleConfig)
    add_config_flags(parser, "KV transfer", TransferConfig)
    add_server_flags(parser, port=30000)
    parser.add_argument(
        "--grpc-mode", action="store_true", help="serve SGLang's gRPC service on the port, and not HTTP"
    )
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--inherited-socket", type=int, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    defer_garbage_collection()
    if arguments.grpc_mode and find_spec("smg_grpc_proto") is None:
        raise SetupError(f"--grpc-mode needs the grpc extra; {install_hint('grpc')}")
    if not arguments.supervised:
        _run(arguments)
        return
    exit_with_parent()
    try:
        _run(arguments)
    except SetupError as error:
        print(error)  # `baton up` reports it, once for all of its workers
        sys.exit(1)


def _run(arguments: argparse.Namespace) -> None:
    config, server = read_config(arguments, EngineConfig), read_config(arguments, ServerConfig)
    if config.node_rank:
        _follow(arguments, config)
    elif arguments.inherited_socket is None:
        _serve(arguments, config, net.bind(server.host, server.port))
    else:
        _serve(arguments, config, socket.socket(fileno=arguments.inherited_socket))


def _serve(arguments: argparse.Namespace, config: EngineConfig, sock: socket.socket) -> None:
    from baton.api.server import serve
    from baton.engine.disagg.peer_settings import PeerSettings
    from baton.sizing.model_files import open_served_checkpoint

    role, access, sessions = (
        read_config(arguments, RoleConfig),
        read_access(arguments),
        read_config(arguments, SessionConfig),
    )
    start_logging(arguments, role.role)
    transfer = read_config(arguments, TransferConfig)
    peers = PeerSettings(sock.getsockname()[0], role, transfer, access.cluster_key, arguments.supervised)
    peers.check(role.role)
    tls = load_tls(arguments.ssl_certfile, arguments.ssl_keyfile, arguments.ssl_ca_certs)
    checkpoint = open_served_checkpoint(config, arguments.stored_quantization)
    options = {"drain_timeout_s": arguments.drain_timeout, "grpc": arguments.grpc_mode, "tls": tls}
    run_until_signalled(partial(serve, config, checkpoint, peers, access, sessions, sock, **options))


def _follow(arguments: argparse.Namespace, config: EngineConfig) -> None:
    """Runs the ranks of a node other than node 0. It serves no API, and takes its settings from node 0."""
    from baton.engine.ranks import launch
    from baton.sizing.model_files import open_served_checkpoint
    from baton.sizing.numa_plan import bindings_of, with_numa_nodes
    from baton.sizing.parallelism import resolve_parallelism

    start_logging(arguments, f"node {config.node_rank}")
    key = read_config(arguments, AccessConfig).cluster_key
    checkpoint = open_served_checkpoint(config, arguments.stored_quantization)
    sizes = resolve_parallelism(config, checkpoint)
    host, port = launch.rendezvous_address(config, key)
    own = str(checkpoint.path), config.load_format, config.threads, config.base_gpu_id
    bindings = bindings_of(*with_numa_nodes([config]))
    spec = launch.FollowerSpec(host, port, key, key, sizes, config.node_rank, *own, config.context_length, bindings)
    ranks = launch.ranks_of_node(sizes, config.node_rank, config.nnodes)
    run_until_signalled(partial(launch.run_node, spec, ranks, arguments.drain_timeout))
