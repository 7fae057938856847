"""API keys for workers that listen on a network, where others than the router can reach them."""

import secrets

import aiohttp
from msgspec.structs import replace

from baton.config import AccessConfig, Role
from baton.http.access import CALLER_HEADER, key_digest
from baton.router.fleet.headers import key_headers
from baton.router.fleet.worker_handle import Payload, WorkerHandle

_KEY_BYTES = 32


def keys_across_hosts(given: AccessConfig) -> tuple[AccessConfig, AccessConfig]:
    """The router's keys and the workers'. Workers get all three kinds, with random ones for those not given."""
    router = replace(given, cluster_key=given.cluster_key or secrets.token_hex(_KEY_BYTES))
    admin_key = given.admin_api_key or secrets.token_hex(_KEY_BYTES)
    return router, replace(router, api_key=given.api_key or admin_key, admin_api_key=admin_key)


class KeyedWorkerHandle(WorkerHandle):
    """A worker with a key that clients may lack. The router checks the client's key, and sends this one instead."""

    def __init__(self, url: str, role: Role, key: str) -> None:
        super().__init__(url, role)
        self._authorization = key_headers(key)

    async def send(
        self, http: aiohttp.ClientSession, method: str, path: str, body: Payload, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        caller = {CALLER_HEADER: key_digest(headers.get("Authorization", "")).hex()}
        return await super().send(http, method, path, body, caller | headers | self._authorization)

    async def probe(self, http: aiohttp.ClientSession, headers: dict[str, str]) -> None:
        await super().probe(http, headers | self._authorization)
