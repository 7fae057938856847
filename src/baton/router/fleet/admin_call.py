"""An admin request as the router sends it to one worker, and the merging of the workers' results into one reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NotRequired, TypedDict
from urllib.parse import urlencode

import aiohttp
import msgspec
from aiohttp import web as aiohttp_web

from baton.config import Role
from baton.errors import RequestError, error_message
from baton.http import web
from baton.http.dialects import Json
from baton.router.fleet.headers import passed_headers
from baton.router.fleet.spool import Spool
from baton.router.fleet.worker_handle import Payload, WorkerHandle

_PARTLY_DONE = 502


class WorkerResult(TypedDict):
    url: str
    role: Role
    status: int
    success: bool
    message: str


class FleetResult(TypedDict):
    """The reply of a fleet-wide admin route. A worker's own reply fields appear here and in each of `workers`."""

    success: bool
    message: str
    workers: list[WorkerResult]
    error: NotRequired[Json]


@dataclass(frozen=True)
class AdminCall:
    path: str
    fields: Json = field(default_factory=dict)
    spool: Spool | None = None
    headers: dict[str, str] = field(default_factory=dict)
    is_in_query: bool = False  # the fields go in the query string, and not in a JSON body

    @classmethod
    async def of(cls, request: aiohttp_web.Request) -> "AdminCall":
        body = await web.read_body(request)
        fields = web.parse(body, Json) if body else _query_of(request)
        return cls(request.path, fields, None, passed_headers(request), is_in_query=not body)

    @classmethod
    async def of_raw(cls, request: aiohttp_web.Request) -> "AdminCall":
        return cls(request.path, _query_of(request), await Spool.of(request), passed_headers(request), is_in_query=True)

    @cached_property
    def json_body(self) -> bytes:
        """Encoded once for all workers, since it may hold tensors."""
        return msgspec.json.encode(self.fields)

    def with_fields(self, **fields: object) -> "AdminCall":
        return replace(self, fields=self.fields | fields)

    async def send(self, http: aiohttp.ClientSession, worker: WorkerHandle) -> "AdminResult":
        if worker.problem:
            return AdminResult(worker, 503, f"it is down: {worker.problem}", is_reached=False)
        path, headers = self.path, self.headers
        body: Payload = b""
        if self.is_in_query:
            path += f"?{urlencode(self.fields, doseq=True)}"
        else:
            body = self.json_body
        if self.spool:
            body = self.spool.chunks()
            headers = headers | {"Content-Type": web.BYTES, "Content-Length": str(self.spool.size_bytes)}
        try:
            reply = await worker.fetch(http, "POST", path, body, headers)
        except RequestError as error:
            return AdminResult(worker, error.status, error.message)
        return _read_result(worker, *reply)

    def close(self) -> None:
        if self.spool:
            self.spool.close()


@dataclass
class AdminResult:
    worker: WorkerHandle
    status: int
    message: str
    fields: Json = field(default_factory=dict)
    is_reached: bool = True

    @property
    def is_success(self) -> bool:
        return self.status == 200

    @property
    def is_refusal(self) -> bool:
        """The worker rejected the call and is unchanged. After any other failure its state is unknown."""
        return 400 <= self.status < 500

    @property
    def commit(self) -> str | None:
        """The Hugging Face commit of what the worker loaded."""
        return self.fields.get("revision") if self.is_success else None

    def describe(self) -> Json:
        own = {"url": self.worker.url, "role": self.worker.role, "status": self.status}
        return self.fields | own | {"success": self.is_success, "message": self.message}


def report(results: Sequence[AdminResult], consequence: str = "", **totals: object) -> aiohttp_web.Response:
    """Merge the results into one reply. `consequence` tells the user what follows if only some workers succeeded."""
    if not results:
        raise RequestError("the router has no workers; add one with /add_worker", status=503)
    done = [result for result in results if result.is_success]
    failed = sorted((result for result in results if not result.is_success), key=lambda result: result.status)
    first = (done or failed)[0]
    body = first.fields | totals | {"success": not failed, "message": first.message}
    body["workers"] = [result.describe() for result in results]
    if not failed:
        return web.json_response(body)
    worker = failed[0].worker
    message = f"{failed[0].message} (at the {worker.role} worker {worker.url})"
    if done:
        message = f"only {len(done)} of {len(results)} workers succeeded{consequence and '; '}{consequence}: {message}"
    error = RequestError(message, status=_PARTLY_DONE if done else failed[0].status)
    body |= {name: message for name in ("message", "error_message") if name in body}
    return web.json_response(body | web.error_body(error), error.status)


def _query_of(request: aiohttp_web.Request) -> Json:
    query = request.query
    return {name: values if len(values := query.getall(name)) > 1 else values[0] for name in set(query)}


def _read_result(worker: WorkerHandle, status: int, body: bytes, content_type: str) -> AdminResult:
    if content_type == "text/plain":
        return AdminResult(worker, status, body.decode(errors="replace").strip())
    fields: Json = {}
    with suppress(msgspec.DecodeError):
        fields = msgspec.json.decode(body, type=Json)
    message = (
        fields.get("message") or fields.get("error_message") or ("Done." if status == 200 else error_message(body))
    )
    return AdminResult(worker, status, str(message), {name: value for name, value in fields.items() if name != "error"})
