"""The router's handle on one worker: its health checks, its load and model state, and HTTP calls to it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import aiohttp
import msgspec
from msgspec import Struct

from baton.config import Role, RouterConfig
from baton.core.worker import sum_stats
from baton.errors import RequestError, error_message
from baton.http.fingerprint import Fingerprint
from baton.router.fleet.affinity import Affinity
from baton.router.fleet.resource_errors import ResourceErrors
from baton.router.fleet.rotation import ADAPTER_PREFIX
from baton.router.fleet.workload import WorkerSpeed, Workload
from baton.runtime import net
from baton.runtime.notifier import Notifier

logger = logging.getLogger(__name__)

_PROBE_INTERVAL_S = 1.0
_FIRST_RETRY_S, _RETRY_GROWTH = 0.02, 1.05  # frequent probes notice a starting worker promptly

Payload = bytes | bytearray | AsyncIterator[bytes]


class _AdapterInfo(Struct):
    digest: str


class WorkerInfo(Struct):
    """The part of a worker's `/server_info` that the router uses."""

    instance_id: str = ""
    pid: int | None = None
    role: Role = "unified"
    launch_role: Role = "unified"
    is_draining: bool = False
    disaggregation_bootstrap_port: int | None = None
    served_model_name: str = ""
    fingerprint: Fingerprint = {}
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    launch_weights: str = ""
    load_format: str = "auto"
    is_paused: bool = False
    is_embedding: bool = False
    max_total_tokens: int = 0
    context_length: int = 0
    active_calls: int = 0
    transports: list[str] = []
    tiers: dict[str, dict[str, int]] = {}
    internal_states: list[dict[str, Any]] = []
    speed: WorkerSpeed = WorkerSpeed()
    rank_count: int = 1
    random_seed: int | None = None
    weight_version: str = "default"
    loaded_adapters: dict[str, _AdapterInfo] = {}
    released_memory: list[str] = []
    cache_salt_from_api_key: bool | None = None  # None: it salts whichever keys the router tells it to


class ModelState(NamedTuple):
    """A worker's model, with the parts that admin routes change."""

    model: Fingerprint  # everything that outputs depend on, except adapters
    launch_weights: str | None  # their digest; None for dummy weights, which are meant to be replaced
    weight_version: str
    adapters: dict[str, str]  # digests by name
    released: frozenset[str]

    @classmethod
    def of(cls, info: WorkerInfo) -> "ModelState":
        model = info.fingerprint | {"served_model_name": info.served_model_name}
        model["tool_call_parser"] = info.tool_call_parser or "auto"
        model["reasoning_parser"] = info.reasoning_parser or "auto"
        launch_weights = None if info.load_format == "dummy" else info.launch_weights
        adapters = {name: adapter.digest for name, adapter in info.loaded_adapters.items()}
        return cls(model, launch_weights, info.weight_version, adapters, frozenset(info.released_memory))

    @property
    def weights(self) -> tuple[str, str]:
        """The weights' digest and version."""
        return str(self.model.get("weights")), self.weight_version


class ReconcileFailure(NamedTuple):
    """A failed attempt to bring a worker to the desired state."""

    reason: str
    revision: int  # of the desired state that was attempted
    retry_at_s: float


class WorkerHandle:
    def __init__(self, url: str, role: Role | None, bootstrap_port: int | None = None) -> None:
        """With no `role`, the worker is asked for it."""
        self.url = url.rstrip("/")
        self.host = net.host_of(url)
        self.role: Role = role or "unified"
        self.info = WorkerInfo()
        self.model_state = ModelState.of(self.info)
        self.is_changing = False  # `model_state` is frozen while an admin call changes the worker
        self.reconcile_failure: ReconcileFailure | None = None
        self.problem: str | None = "it has not answered yet"
        self.has_been_probed = False
        self.is_restarting = False  # its supervisor has seen it exit, and it is not yet up again
        self.is_quiet = False  # it is expected to exit, so that is not logged as a warning
        # `Fleet.add` replaces these three with the fleet's own.
        self.resource_errors = ResourceErrors()
        self.changed = Notifier()
        self.probe_timeout = aiohttp.ClientTimeout(total=RouterConfig().health_check_timeout_secs)
        self.affinity = Affinity()
        self.workload = Workload()
        self.in_flight = 0  # requests from this router
        self.outages = 0
        self._external_requests = 0
        self.given_role = role
        self._given_bootstrap_port = bootstrap_port
        self._pending_waits: set[asyncio.Timeout] = set()
        self._is_unresponsive = False
        self._probe_now = asyncio.Event()
        self._probe_numbers = count()
        self._latest_probe = self._latest_answered_probe = 0
        self._refreshing = asyncio.Lock()
        self._notified_state: object = None

    @property
    def is_up(self) -> bool:
        return self.problem is None

    @property
    def is_paused(self) -> bool:
        return self.is_up and self.info.is_paused

    @property
    def load(self) -> int:
        return self.in_flight + self._external_requests

    @property
    def bootstrap_port(self) -> int | None:
        return self._given_bootstrap_port or self.info.disaggregation_bootstrap_port

    def identity(self, adapters: Iterable[str] = ()) -> Fingerprint:
        """Everything that the output of a request with these adapters depends on."""
        digests = {ADAPTER_PREFIX + name: self.model_state.adapters.get(name, "") for name in adapters}
        return self.model_state.model | digests

    def adopt_model_state(self) -> None:
        self.model_state = ModelState.of(self.info)
        self._notify_if_changed()

    def describe(self, problem: str | None) -> dict[str, Any]:
        return {
            "url": self.url,
            "role": self.role,
            "pid": self.info.pid,
            "healthy": not problem,
            "problem": problem,
            "load": self.load,
            "bootstrap_port": self.bootstrap_port if self.role == "prefill" else None,
            "instance_id": self.info.instance_id,
            "weight_version": self.model_state.weight_version,
            "adapters": list(self.model_state.adapters),
            "transports": self.info.transports,
            "tiers": self.info.tiers,
            "state": sum_stats(self.info.internal_states) if self.is_up else None,
        }

    def probe_soon(self) -> None:
        self._probe_now.set()

    def mark_down(self, problem: str) -> None:
        if self.is_up:
            level = logging.DEBUG if self.is_quiet else logging.WARNING
            logger.log(level, "the %s worker at %s is out of rotation: %s", self.role, self.url, problem)
            self.outages += not self.is_quiet
            self._probe_now.set()  # perhaps only one connection failed
        self.problem, self.has_been_probed = problem, True
        self._latest_probe = next(self._probe_numbers)  # a probe in flight may predate this failure, so ignore it
        self._notify_if_changed()

    async def send(
        self, http: aiohttp.ClientSession, method: str, path: str, body: Payload, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        async with self.awaited(unresponsive_status=503):  # the worker has not accepted the request
            headers = {"Content-Type": "application/json", **headers}
            return await http.request(method, self.url + path, data=body, headers=headers, allow_redirects=False)

    async def fetch(
        self, http: aiohttp.ClientSession, method: str, path: str, body: Payload, headers: dict[str, str]
    ) -> tuple[int, bytes, str]:
        """The status, body and content type of a whole reply."""
        async with await self.send(http, method, path, body, headers) as reply, self.awaited():
            return reply.status, await reply.read(), reply.content_type

    @asynccontextmanager
    async def awaited(self, unresponsive_status: int = 502) -> AsyncIterator[None]:
        """Wrap any wait on this worker. It raises `RequestError` if the worker is lost or fails a health check."""
        try:
            async with asyncio.timeout(0 if self._is_unresponsive else None) as wait:
                self._pending_waits.add(wait)
                try:
                    yield
                finally:
                    self._pending_waits.discard(wait)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if self.resource_errors.note(error):
                raise self.resource_errors.error() from None
            self.mark_down(net.describe(error))
            raise RequestError(f"cannot reach the {self.role} worker: {net.describe(error)}", status=503) from None
        except aiohttp.SocketTimeoutError:
            raise RequestError(
                f"the {self.role} worker sent nothing within --request-timeout-secs", status=504
            ) from None
        except TimeoutError:
            raise RequestError(
                f"lost the {self.role} worker: it has stopped answering", status=unresponsive_status
            ) from None
        except aiohttp.ClientError:
            self.mark_down("a connection was closed")
            raise RequestError(f"lost the {self.role} worker: the connection was closed", status=502) from None

    async def watch(self, http: aiohttp.ClientSession, headers: dict[str, str]) -> None:
        """Run health checks until cancelled."""
        retry_s = _FIRST_RETRY_S
        while True:
            await self.probe(http, headers)
            self._probe_now.clear()
            retry_s = _FIRST_RETRY_S if self.is_up else min(retry_s * _RETRY_GROWTH, _PROBE_INTERVAL_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._probe_now.wait(), _PROBE_INTERVAL_S if self.is_up else retry_s)

    async def refresh(self, http: aiohttp.ClientSession, headers: dict[str, str]) -> bool:
        """Whether a probe that began after this call found the worker up. Concurrent calls share their probes."""
        number = next(self._probe_numbers)
        async with self._refreshing:
            if self.is_up and self._latest_answered_probe < number:
                await self.probe(http, headers)
        return self.is_up and self._latest_answered_probe > number

    async def probe(self, http: aiohttp.ClientSession, headers: dict[str, str]) -> None:
        """One health check. A worker replies from its event loop even during a long step, so a timeout is a freeze."""
        number = next(self._probe_numbers)
        try:
            url = f"{self.url}/server_info"
            async with http.get(url, headers=headers, timeout=self.probe_timeout, allow_redirects=False) as reply:
                self._is_unresponsive, body = False, await reply.read()
            if reply.status != 200:
                self.mark_down(error_message(body))
            elif number >= self._latest_probe:  # an overtaken probe may predate a change
                self._latest_probe = self._latest_answered_probe = number
                await self._update(http, msgspec.json.decode(body, type=WorkerInfo))
                self._notify_if_changed()
        except TimeoutError:
            self.mark_down("it has stopped answering")
            self._is_unresponsive = True
            for wait in self._pending_waits:
                if not wait.expired():
                    wait.reschedule(asyncio.get_running_loop().time())
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            if not self.resource_errors.note(error):
                self.mark_down(net.describe_call(error, self.url))

    async def _update(self, http: aiohttp.ClientSession, info: WorkerInfo) -> None:
        earlier, self.info, self.workload.speed = self.info, info, info.speed
        if info.instance_id != earlier.instance_id:
            self.affinity, self.reconcile_failure, self.is_changing = Affinity(info.max_total_tokens), None, False
        if not self.is_changing:
            self.adopt_model_state()
        self._external_requests = max(info.active_calls - self.in_flight, 0)
        # Any worker can serve whole requests, so one that was registered as unified stays so until /set_role.
        is_as_given = self.given_role == "unified" and info.role == info.launch_role
        self.role = "unified" if is_as_given else info.role
        if not self.is_up:
            earlier_problem = self.problem
            self.problem = await self._misconfiguration(http)
            self.has_been_probed, self.is_restarting = True, False
            if self.problem and (info.instance_id, self.problem) != (earlier.instance_id, earlier_problem):
                logger.warning("the %s worker at %s is out of rotation: %s", self.role, self.url, self.problem)
            elif self.is_up and earlier.instance_id:
                logger.info("the %s worker at %s is back", self.role, self.url)

    def _notify_if_changed(self) -> None:
        """Most probes find only a new load, which wakes nobody."""
        info = self.info
        state = self.is_up, self.role, self.model_state, info.instance_id, info.is_draining, info.is_paused
        if state != self._notified_state:
            self._notified_state = state
            self.changed.notify()

    async def _misconfiguration(self, http: aiohttp.ClientSession) -> str | None:
        if not self.info.instance_id:
            return "it is not a Baton worker"
        if self.given_role not in (None, "unified", self.info.launch_role, self.info.role):
            return f"it was given as a {self.given_role} worker, and started as a {self.info.launch_role} one"
        if self.url.startswith("https:"):  # the bootstrap service has no TLS, so the router leaves it alone
            return None
        if (port := self.bootstrap_port) != self.info.disaggregation_bootstrap_port and port:
            try:  # the given port may be forwarded to the worker's own
                async with http.get(f"{net.http_url(self.host, port)}/health", timeout=self.probe_timeout) as reply:
                    reply.raise_for_status()
            except (aiohttp.ClientError, TimeoutError):
                return f"its bootstrap port is {self.info.disaggregation_bootstrap_port}, and {port} does not answer"
        return None
