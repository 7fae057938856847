"""Run the router alone, in front of workers that are started separately."""

import argparse
import asyncio
import logging

from baton import net
from baton.cli.flags import add_config_flags, add_server_flags, read_config
from baton.cli.service import run_until_signalled, start_logging
from baton.config import AccessConfig, RouterConfig, ServerConfig, SessionConfig
from baton.errors import SetupError

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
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
    add_config_flags(parser, "routing", RouterConfig)
    add_server_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from baton.router.app import RouterSettings, routing
    from baton.router.fleet import Fleet
    from baton.router.member import Member

    config, server = read_config(arguments, RouterConfig), read_config(arguments, ServerConfig)
    members = [
        *(Member(url, "prefill", port) for url, port in _prefill_addresses(arguments.prefill)),
        *(Member(url, "decode") for url in arguments.decode),
        *(Member(url, "unified") for url in arguments.worker_urls),
    ]
    config.check_roles([member.role for member in members], "--worker-urls")
    start_logging(server.log_level, "router")
    settings = RouterSettings(config, read_config(arguments, AccessConfig), read_config(arguments, SessionConfig))
    sock = net.bind(server.host, server.port)

    async def serve() -> None:
        async with routing(Fleet(members, config), settings, sock):
            logger.info("routing at %s to %d workers", net.local_url(sock), len(members))
            await asyncio.Future()

    run_until_signalled(serve())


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
