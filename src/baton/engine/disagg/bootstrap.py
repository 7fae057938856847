"""The bootstrap service, at which decode workers look up where a prefill worker's ranks listen.

With a cluster key, `/route` first answers 401 with a challenge, and takes the request again signed together with it.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlencode

import aiohttp
import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Struct

from baton.config import Port
from baton.errors import RequestError
from baton.http import cluster_key, web
from baton.layout.parallel import Shard
from baton.runtime import net

_MAX_RANKS = 4096
_MAX_REPLY_BYTES = 4096
_RANK_QUERY = ("engine_rank", "target_dp_group", "target_pp_rank")
_MAX_CHALLENGES = 4096
_CHALLENGE = "Baton-Challenge"
_SIGNATURE = "Baton-Signature"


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


class _RankKey(NamedTuple):
    tp: int
    dp: int
    pp: int


class BootstrapService:
    def __init__(self, own_ranks: Sequence[Registration], key: str | None) -> None:
        self._own_rank = own_ranks[0]
        self._key = key
        self._challenges: dict[str, None] = {}  # those not yet answered, oldest first
        self._ranks: dict[_RankKey, RankAddress] = {}
        for rank in own_ranks:
            self._register(rank)

    def app(self) -> aiohttp_web.Application:
        app = web.new_app()
        app.router.add_put("/route", self._put_route)
        app.router.add_get("/route", self._get_route)
        app.router.add_get("/health", self._health)
        return app

    def _register(self, entry: Registration) -> None:
        rank = _RankKey(entry.attn_tp_rank, entry.attn_dp_rank, entry.pp_rank)
        if rank not in self._ranks and len(self._ranks) >= _MAX_RANKS:
            raise RequestError(f"the limit of {_MAX_RANKS} ranks is reached")
        self._ranks[rank] = RankAddress(entry.rank_ip, entry.rank_port)

    async def _challenge(self, request: aiohttp_web.Request) -> aiohttp_web.Response | None:
        """The reply to a request that does not prove the key, or None."""
        if self._key is None:
            return None
        if (challenge := request.headers.get(_CHALLENGE)) in self._challenges:
            del self._challenges[challenge]
            signed = challenge, request.method, request.path_qs, bytes(await web.read_body(request))
            if cluster_key.is_signed(request.headers.get(_SIGNATURE), self._key, "bootstrap", *signed):
                return None
        if len(self._challenges) >= _MAX_CHALLENGES:
            del self._challenges[next(iter(self._challenges))]
        response = web.error_response(RequestError("this route takes a proof of the --cluster-key", status=401))
        response.headers[_CHALLENGE] = challenge = secrets.token_hex(16)
        self._challenges[challenge] = None
        return response

    async def _put_route(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        if (challenge := await self._challenge(request)) is not None:
            return challenge
        self._register(web.parse(await web.read_body(request), Registration))
        return aiohttp_web.Response(text="OK")

    async def _get_route(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        if (challenge := await self._challenge(request)) is not None:
            return challenge
        try:
            rank = _RankKey(*(int(request.query[name]) for name in _RANK_QUERY))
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
        address = self._ranks[rank]
        response = web.json_response(address)
        if self._key is not None:
            signed = request.headers[_CHALLENGE], address.rank_ip, address.rank_port
            response.headers[_SIGNATURE] = cluster_key.sign(self._key, "rank address", *signed)
        return response

    async def _health(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        return aiohttp_web.Response(text="OK")


class FoundRank(NamedTuple):
    host: str
    port: int
    is_signed: bool  # by a service that holds the key


async def find_rank(ip: str, port: int, key: str | None, shard: Shard) -> FoundRank:
    """Ask the bootstrap service at this address where one of its ranks listens."""
    path = "/route?" + urlencode(dict(zip(_RANK_QUERY, (shard.index, shard.replica, shard.stage), strict=True)))
    url = net.http_url(ip, port) + path
    reply, body = await _get(url, {})
    if (challenge := reply.headers.get(_CHALLENGE)) is not None:
        if key is None:
            raise ConnectionError("only the prefill worker has a --cluster-key; give both the same")
        signature = cluster_key.sign(key, "bootstrap", challenge, "GET", path, b"")
        reply, body = await _get(url, {_CHALLENGE: challenge, _SIGNATURE: signature})
        if reply.status == 401:
            raise ConnectionError("the two workers have different values of --cluster-key; give both the same")
    try:
        host, rank_port = msgspec.structs.astuple(msgspec.json.decode(body, type=RankAddress))
    except msgspec.DecodeError:
        raise ConnectionError("it is not a bootstrap service") from None
    is_signed = cluster_key.is_signed(reply.headers.get(_SIGNATURE), key, "rank address", challenge, host, rank_port)
    # A wildcard address, or the loopback address of a remote service, stands for the service's own host.
    is_with_service = net.is_wildcard(host) or (net.is_loopback(host) and not net.is_loopback(ip))
    return FoundRank(ip if is_with_service else host, rank_port, is_signed)


async def _get(url: str, headers: dict[str, str]) -> tuple[aiohttp.ClientResponse, bytes]:
    try:
        async with aiohttp.ClientSession() as http, http.get(url, headers=headers, allow_redirects=False) as reply:
            return reply, await reply.content.read(_MAX_REPLY_BYTES)
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except aiohttp.ClientError as error:
        raise ConnectionError(net.describe(error)) from None
