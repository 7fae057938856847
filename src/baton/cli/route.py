"""Run the router alone, in front of workers that are started separately."""

import argparse
import asyncio
import logging
from itertools import cycle

from baton.cli.flags import add_config_flags, add_router_flags, read_client_tls, read_router_settings
from baton.cli.parser import CommandParser
from baton.cli.service import defer_garbage_collection, run_until_signalled, start_logging
from baton.cli.sglang_flags import COMMON, ROUTER, WITHOUT_WORKERS
from baton.config import ClientTlsConfig
from baton.errors import SetupError
from baton.runtime import net
from baton.runtime.tls import require_https

EXAMPLE = "baton route --prefill http://127.0.0.1:30000 --decode http://127.0.0.1:30001"
logger = logging.getLogger(__name__)


def add_flags(parser: CommandParser) -> None:
    parser.take_launch_lines(COMMON | WITHOUT_WORKERS | ROUTER)
    workers = parser.add_argument_group("workers")
    workers.add_argument(
        "--prefill",
        action="extend",
        nargs="+",
        default=[],
        metavar="URL [BOOTSTRAP_PORT]",
        help="a prefill worker; without a port, the worker is asked for it",
    )
    workers.add_argument("--decode", action="extend", nargs="+", default=[], metavar="URL", help="a decode worker")
    workers.add_argument("--worker-urls", action="extend", nargs="+", default=[], metavar="URL", help="unified workers")
    workers.add_argument(
        "--prefill-bootstrap-ports",
        nargs="+",
        default=[],
        metavar="PORT",
        help="those ports, in the order of --prefill",
    )
    add_config_flags(parser, "TLS to the workers", ClientTlsConfig)
    add_router_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    defer_garbage_collection()
    from baton.router.app import routing
    from baton.router.fleet.fleet import Fleet
    from baton.router.fleet.worker_handle import WorkerHandle

    settings = read_router_settings(arguments, read_client_tls(arguments))
    prefill_words, ports = arguments.prefill, arguments.prefill_bootstrap_ports
    if ports:
        if len(ports) not in (1, len(prefill_words)):
            raise SetupError("--prefill-bootstrap-ports does not match --prefill; give one port, or one for each URL")
        prefill_words = [word for pair in zip(prefill_words, cycle(ports)) for word in pair]
    workers = [
        *(WorkerHandle(url, "prefill", port) for url, port in _prefill_addresses(prefill_words)),
        *(WorkerHandle(url, "decode") for url in arguments.decode),
        *(WorkerHandle(url, "unified") for url in arguments.worker_urls),
    ]
    if settings.control_plane.has_principals and settings.access.api_key and not settings.access.admin_api_key:
        raise SetupError(
            "workers with --api-key accept the router's word on control-plane keys and JWTs only with their admin key; "
            "give the router and the workers one --admin-api-key"
        )
    if settings.worker_tls:
        for worker in workers:
            require_https(worker.url)
    start_logging(arguments, "router")
    sock = net.bind(arguments.host, arguments.port)

    async def serve(terminated: asyncio.Event) -> None:
        async with routing(Fleet(workers, settings.routing), settings, sock) as inference:
            logger.info("routing at %s to %d workers", net.local_url(sock, bool(settings.tls)), len(workers))
            await terminated.wait()
            await inference.drain.finish(settings.drain_timeout_s)

    run_until_signalled(serve)


def _prefill_addresses(words: list[str]) -> list[tuple[str, int | None]]:
    addresses: list[tuple[str, int | None]] = []
    for word in words:
        if not addresses or not (word.isdecimal() or word.lower() == "none"):
            addresses.append((word, None))
        elif word.isdecimal():
            if not 0 < int(word) < 65536:
                raise SetupError(f"{word} is not a port; give the worker's --disaggregation-bootstrap-port")
            addresses[-1] = (addresses[-1][0], int(word))
    return addresses
