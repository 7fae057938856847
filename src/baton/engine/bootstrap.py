"""The bootstrap service, at which decode workers look up where a prefill worker's ranks listen."""

from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Struct

from baton import net, web
from baton.config import Port
from baton.errors import RequestError

_MAX_RANKS = 4096
_MAX_REPLY_BYTES = 4096
_RANK_QUERY = ("engine_rank", "target_dp_group", "target_pp_rank")


class RankAddress(Struct, frozen=True):
    rank_ip: str
    rank_port: Port


class Registration(RankAddress, frozen=True):
    attn_tp_size: int = 1
    attn_tp_rank: int = 0
    attn_dp_size: int = 1
    attn_dp_rank: int = 0
    pp_size: int = 1
    pp_rank: int = 0
    page_size: int | None = None


class _Rank(NamedTuple):
    tp: int
    dp: int
    pp: int


class BootstrapService:
    def __init__(self, own_rank: Registration) -> None:
        self._own_rank = own_rank
        self._ranks: dict[_Rank, RankAddress] = {}
        self._register(own_rank)

    def app(self) -> aiohttp_web.Application:
        app = web.new_app()
        app.router.add_put("/route", self._put_route)
        app.router.add_get("/route", self._get_route)
        app.router.add_get("/health", self._health)
        return app

    def _register(self, entry: Registration) -> None:
        rank = _Rank(entry.attn_tp_rank, entry.attn_dp_rank, entry.pp_rank)
        if rank not in self._ranks and len(self._ranks) >= _MAX_RANKS:
            raise RequestError(f"the limit of {_MAX_RANKS} ranks is reached")
        self._ranks[rank] = RankAddress(entry.rank_ip, entry.rank_port)

    async def _put_route(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        self._register(web.parse(await web.read_body(request), Registration))
        return aiohttp_web.Response(text="OK")

    async def _get_route(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        try:
            rank = _Rank(*(int(request.query[name]) for name in _RANK_QUERY))
        except (KeyError, ValueError):
            raise RequestError(f"{', '.join(_RANK_QUERY)} are all required, as whole numbers") from None
        if rank == (-1, -1, -1):
            own = self._own_rank
            return web.json_response(
                {
                    "prefill_attn_tp_size": own.attn_tp_size,
                    "prefill_dp_size": own.attn_dp_size,
                    "prefill_pp_size": own.pp_size,
                    "prefill_page_size": own.page_size,
                }
            )
        if rank not in self._ranks:
            raise RequestError("no such rank has registered", status=404)
        return web.json_response(self._ranks[rank])

    async def _health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        return aiohttp_web.Response(text="OK")


async def find_rank(host: str, port: int) -> tuple[str, int]:
    """Ask the bootstrap service at this address where its first rank listens."""
    url, query = f"{net.http_url(host, port)}/route", dict.fromkeys(_RANK_QUERY, 0)
    try:
        async with (
            aiohttp.ClientSession() as http,
            http.get(url, params=query, allow_redirects=False) as reply,
        ):
            address = msgspec.json.decode(await reply.content.read(_MAX_REPLY_BYTES), type=RankAddress)
    except aiohttp.ClientError as error:
        raise ConnectionError(net.describe(error)) from None
    except msgspec.DecodeError:
        raise ConnectionError("it is not a bootstrap service") from None
    # A rank that listens on every address is on the same host as its service.
    return host if address.rank_ip in ("0.0.0.0", "::") else address.rank_ip, address.rank_port
