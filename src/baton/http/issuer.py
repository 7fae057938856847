"""Verifies JWTs against an OIDC issuer's published keys. Needs the jwt extra."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import Any

import aiohttp
import jwt
import msgspec
from msgspec import Struct

from baton.errors import RequestError
from baton.runtime import net

logger = logging.getLogger(__name__)

MIN_FETCH_INTERVAL_S = 10.0  # so that tokens with unknown key ids cannot flood the issuer
REFRESH_AFTER_S = 300.0
MAX_KEY_AGE_S = 3600.0  # how long keys outlast an outage of the issuer
_FETCH_TIMEOUT_S = 5.0
_MAX_DOCUMENT_BYTES = 2**20
_CLOCK_SKEW_S = 30
# With a symmetric algorithm, anyone who read the published key could sign.
_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")


class _Discovery(Struct):
    jwks_uri: str


class _KeySet(Struct):
    keys: list[dict[str, Any]]


class Issuer:
    """Keys are fetched when a token first needs them, so a router starts while its issuer is down."""

    def __init__(self, name: str, audience: str, jwks_uri: str | None) -> None:
        self._name = name
        self._audience = audience
        self._jwks_uri = jwks_uri
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_s = self._tried_s = -math.inf
        self._fetch: asyncio.Task[None] | None = None

    async def verify(self, token: bytes) -> dict[str, Any]:
        """Returns the token's claims."""
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in _ALGORITHMS:
                raise jwt.InvalidAlgorithmError(f"its algorithm is not one of {', '.join(_ALGORITHMS)}")
            key = await self._key(header.get("kid"))
            return jwt.decode(
                token,
                key,
                [key.algorithm_name],
                options={"require": ["iss", "aud", "exp"]},
                audience=self._audience,
                issuer=self._name,
                leeway=_CLOCK_SKEW_S,
            )
        except jwt.PyJWTError as error:
            raise RequestError(f"the token is refused: {str(error)[:200]}", status=401) from None

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        now_s = time.monotonic()
        if now_s - self._fetched_s > MAX_KEY_AGE_S:
            self._keys = {}
        is_wanted = key_id not in self._keys or now_s - self._fetched_s > REFRESH_AFTER_S
        if is_wanted and now_s - self._tried_s >= MIN_FETCH_INTERVAL_S:
            self._tried_s, self._fetch = now_s, asyncio.create_task(self._refresh())
        if key_id not in self._keys and self._fetch:
            await asyncio.shield(self._fetch)  # others wait for it too, even if this client leaves
        if not self._keys:
            raise RequestError("the keys of --jwt-issuer cannot be fetched; the router's log says why", status=503)
        if key_id not in self._keys:
            raise jwt.InvalidKeyError("the issuer has published no key with its `kid`")
        return self._keys[key_id]

    async def _refresh(self) -> None:
        url = self._jwks_uri or f"{self._name.rstrip('/')}/.well-known/openid-configuration"
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT_S), aiohttp.ClientSession() as http:
                if not self._jwks_uri:
                    url = msgspec.json.decode(await _download(http, url), type=_Discovery).jwks_uri
                published = msgspec.json.decode(await _download(http, url), type=_KeySet).keys
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            logger.warning("cannot fetch the keys of --jwt-issuer from %r: %s", url, net.describe(error))
            return
        self._keys, self._fetched_s = {}, time.monotonic()
        for fields in published:
            with suppress(jwt.PyJWTError, LookupError, TypeError, ValueError):  # a set may hold keys of other kinds
                if (key := jwt.PyJWK(fields)).algorithm_name in _ALGORITHMS and key.public_key_use in (None, "sig"):
                    self._keys[key.key_id] = key
        if not self._keys:
            logger.warning("%r has no signing key for any of %s", url, ", ".join(_ALGORITHMS))


async def _download(http: aiohttp.ClientSession, url: str) -> bytearray:
    if not net.is_protected(url):
        raise ValueError("it is not an https:// URL")
    async with http.get(url, allow_redirects=False) as reply:
        if reply.status != 200:
            raise ValueError(f"its status is {reply.status}")
        body = bytearray()
        async for data in reply.content.iter_any():
            if len(body := body + data) > _MAX_DOCUMENT_BYTES:
                raise ValueError(f"it is over {_MAX_DOCUMENT_BYTES} bytes")
        return body
