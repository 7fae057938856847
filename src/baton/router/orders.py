"""An admin request as the router gives it to a worker, and the workers' results as one reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NotRequired, TypedDict
from urllib.parse import urlencode

import aiohttp
import msgspec
from aiohttp import web as aiohttp_web

from baton import web
from baton.config import Role
from baton.errors import RequestError, error_message
from baton.router.headers import passed_headers
from baton.router.member import Member, Payload
from baton.router.spool import Spool

_PARTLY_DONE = 502

Json = dict[str, Any]


class WorkerResult(TypedDict):
    url: str
    role: Role
    status: int
    success: bool
    message: str


class FleetResult(TypedDict):
    """The fields of a worker's own JSON reply are here too, and in each of `workers`."""

    success: bool
    message: str
    workers: list[WorkerResult]
    error: NotRequired[Json]


@dataclass(frozen=True)
class Order:
    path: str
    fields: Json = field(default_factory=dict)
    spool: Spool | None = None
    headers: dict[str, str] = field(default_factory=dict)
    is_in_query: bool = False  # the fields are, and not in a JSON body

    @classmethod
    async def of(cls, request: aiohttp_web.Request) -> "Order":
        body = await web.read_body(request)
        fields = web.parse(body, Json) if body else _query_of(request)
        return cls(request.path, fields, None, passed_headers(request), is_in_query=not body)

    @classmethod
    async def of_raw(cls, request: aiohttp_web.Request) -> "Order":
        return cls(request.path, _query_of(request), await Spool.of(request), passed_headers(request), is_in_query=True)

    @cached_property
    def json_body(self) -> bytes:
        """Encoded once for all workers, since it may hold tensors."""
        return msgspec.json.encode(self.fields)

    def with_fields(self, **fields: object) -> "Order":
        return replace(self, fields=self.fields | fields)

    async def give(self, http: aiohttp.ClientSession, member: Member) -> "Result":
        if member.problem:
            return Result(member, 503, f"it is down: {member.problem}", is_reached=False)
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
            reply = await member.fetch(http, "POST", path, body, headers)
        except RequestError as error:
            return Result(member, error.status, error.message)
        return _read_result(member, *reply)

    def close(self) -> None:
        if self.spool:
            self.spool.close()


@dataclass
class Result:
    member: Member
    status: int
    message: str
    fields: Json = field(default_factory=dict)
    is_reached: bool = True

    @property
    def is_success(self) -> bool:
        return self.status == 200

    @property
    def is_refusal(self) -> bool:
        """The worker is as it was. After any other failure, that is not known."""
        return 400 <= self.status < 500

    @property
    def commit(self) -> str | None:
        """On the hub, of what the worker has loaded."""
        return self.fields.get("revision") if self.is_success else None

    def describe(self) -> Json:
        own = {"url": self.member.url, "role": self.member.role, "status": self.status}
        return self.fields | own | {"success": self.is_success, "message": self.message}


def report(results: Sequence[Result], consequence: str = "", **totals: object) -> aiohttp_web.Response:
    """`consequence` says what follows if only some have succeeded."""
    if not results:
        raise RequestError("the router has no workers; add one with /add_worker", status=503)
    done = [result for result in results if result.is_success]
    failed = sorted((result for result in results if not result.is_success), key=lambda result: result.status)
    first = (done or failed)[0]
    body = first.fields | totals | {"success": not failed, "message": first.message}
    body["workers"] = [result.describe() for result in results]
    if not failed:
        return web.json_response(body)
    member = failed[0].member
    message = f"{failed[0].message} (at the {member.role} worker {member.url})"
    if done:
        message = f"only {len(done)} of {len(results)} workers succeeded{consequence and '; '}{consequence}: {message}"
    error = RequestError(message, status=_PARTLY_DONE if done else failed[0].status)
    body |= {name: message for name in ("message", "error_message") if name in body}
    return web.json_response(body | web.error_body(error), error.status)


def _query_of(request: aiohttp_web.Request) -> Json:
    query = request.query
    return {name: values if len(values := query.getall(name)) > 1 else values[0] for name in set(query)}


def _read_result(member: Member, status: int, body: bytes, content_type: str) -> Result:
    if content_type == "text/plain":
        return Result(member, status, body.decode(errors="replace").strip())
    fields: Json = {}
    with suppress(msgspec.DecodeError):
        fields = msgspec.json.decode(body, type=Json)
    message = (
        fields.get("message") or fields.get("error_message") or ("Done." if status == 200 else error_message(body))
    )
    return Result(member, status, str(message), {name: value for name, value in fields.items() if name != "error"})
