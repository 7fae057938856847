"""One worker, as the router knows it."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from baton import net
from baton.config import Role
from baton.errors import RequestError
from baton.fingerprint import Fingerprint

logger = logging.getLogger(__name__)

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_PROBE_INTERVAL_S = 1.0
_FIRST_RETRY_S, _RETRY_GROWTH = 0.02, 1.1  # a worker that is starting is found soon after it has


class WorkerInfo(Struct):
    """The part of a worker's `/server_info` that the router uses."""

    disaggregation_mode: str = "null"
    disaggregation_bootstrap_port: int | None = None
    served_model_name: str = ""
    pid: int | None = None
    fingerprint: Fingerprint = {}


class Member:
    def __init__(self, url: str, role: Role, bootstrap_port: int | None = None) -> None:
        self.url = url.rstrip("/")
        self.host = net.host_of(url)
        self.role = role
        self.info = WorkerInfo()
        self.problem: str | None = "it has not answered yet"
        self._given_bootstrap_port = bootstrap_port

    @property
    def healthy(self) -> bool:
        return self.problem is None

    @property
    def bootstrap_port(self) -> int | None:
        return self._given_bootstrap_port or self.info.disaggregation_bootstrap_port

    @property
    def identity(self) -> Fingerprint:
        return {**self.info.fingerprint, "served_model_name": self.info.served_model_name}

    def describe(self, problem: str | None) -> dict[str, Any]:
        described = {
            "url": self.url,
            "role": self.role,
            "pid": self.info.pid,
            "healthy": not problem,
            "problem": problem,
        }
        return described | ({"bootstrap_port": self.bootstrap_port} if self.role == "prefill" else {})

    def mark_down(self, problem: str) -> None:
        if self.healthy:
            logger.warning("the %s worker at %s is out of rotation: %s", self.role, self.url, problem)
        self.problem = problem

    async def send(
        self, http: aiohttp.ClientSession, method: str, path: str, body: bytes, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        with self.blamed():
            headers = {"Content-Type": "application/json", **headers}
            return await http.request(method, self.url + path, data=body, headers=headers, allow_redirects=False)

    async def fetch(
        self, http: aiohttp.ClientSession, method: str, path: str, body: bytes, headers: dict[str, str]
    ) -> tuple[int, bytes, str]:
        """The status, body and content type of a whole reply."""
        async with await self.send(http, method, path, body, headers) as reply:
            with self.blamed():
                return reply.status, await reply.read(), reply.content_type

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a failed connection to this worker into the client's error."""
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = net.describe(error) if isinstance(error, OSError) else "the connection was closed"
            if not isinstance(error, TimeoutError):
                self.mark_down(reason)
            raise RequestError(f"lost the {self.role} worker: {reason}", status=502) from None

    async def watch(self, http: aiohttp.ClientSession, headers: dict[str, str]) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            try:
                await self._probe(http, headers)
            except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
                self.mark_down(net.describe(error))
            retry_s = _FIRST_RETRY_S if self.healthy else min(retry_s * _RETRY_GROWTH, _PROBE_INTERVAL_S)
            await asyncio.sleep(_PROBE_INTERVAL_S if self.healthy else retry_s)

    async def _probe(self, http: aiohttp.ClientSession, headers: dict[str, str]) -> None:
        async with http.get(f"{self.url}/health", timeout=_PROBE_TIMEOUT) as reply:
            if reply.status != 200:
                self.mark_down(f"its /health is {reply.status}")
                return
        if not self.healthy:  # it may be a new process, with other settings
            async with http.get(
                f"{self.url}/server_info", headers=headers, timeout=_PROBE_TIMEOUT, raise_for_status=True
            ) as reply:
                self.info = msgspec.json.decode(await reply.read(), type=WorkerInfo)
            self.problem = await self._misconfiguration(http)

    async def _misconfiguration(self, http: aiohttp.ClientSession) -> str | None:
        if self.role != "unified" and self.info.disaggregation_mode != self.role:
            return f"it was started with --disaggregation-mode {self.info.disaggregation_mode}"
        if (port := self.bootstrap_port) != self.info.disaggregation_bootstrap_port and port:
            try:  # the port may be a mapping of the worker's own
                async with http.get(
                    f"{net.http_url(self.host, port)}/health", timeout=_PROBE_TIMEOUT, raise_for_status=True
                ):
                    pass
            except (aiohttp.ClientError, TimeoutError):
                return f"its bootstrap port is {self.info.disaggregation_bootstrap_port}, and {port} does not answer"
        return None
