"""The Responses API's stored responses. They are kept on the server that clients connect to, and so outlive workers.

Items stay the JSON that the client or the worker wrote, so a router needs none of their types.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from aiohttp import web as aiohttp_web
from msgspec import Raw, Struct

from baton import limits
from baton.config import SessionConfig
from baton.errors import RequestError
from baton.http import web
from baton.http.routes import caller_of

HISTORY_FIELD = "relay_history"  # gives a worker the items of the earlier responses
_COPIES = 4  # of stored items that a request holds while it is joined, encoded and parsed


class _Entry(NamedTuple):
    body: bytes
    history: tuple[bytes, ...]  # runs of items, up to its own output; the next response of a chain shares them
    size_bytes: int
    expiry: asyncio.TimerHandle


class _ResponseOutline(Struct):
    id: str
    output: list[Raw]


class _ItemOutline(Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and self.id is not None)


class ResponseStore:
    """No key can reach another's responses, or use up its quota. At a cap, a key's oldest responses go."""

    def __init__(self, config: SessionConfig) -> None:
        self._config = config
        self._entries = defaultdict[str, dict[str, _Entry]](dict)  # by owner and id, oldest first

    def resolve(self, request: aiohttp_web.Request, fields: dict[str, Any]) -> Callable[[bytes], None]:
        """Puts the stored items that a request names into its raw fields. Returns what stores its response."""
        owner, previous = caller_of(request).owner, _decoded(fields.get("previous_response_id"), str)
        history = self._entry(owner, previous, "previous_response_id", 400).history if previous else ()
        history_bytes = sum(map(len, history))
        given = self._input_items(owner, fields, limits.MAX_BODY_BYTES - history_bytes)
        web.charge_more(request, _COPIES * (history_bytes + len(given)))
        fields[HISTORY_FIELD] = Raw(b"[%b]" % b",".join(history))
        return lambda body: self._store(owner, body, (*history, given))

    async def handle(self, request: aiohttp_web.Request) -> aiohttp_web.Response:
        owner, response_id = caller_of(request).owner, request.match_info["response_id"]
        if request.query.get("stream", "false") != "false":
            raise RequestError("stream is not supported for a stored response", field="stream")
        entry = self._entry(owner, response_id, "response_id", 404)
        if request.method == "GET":
            return web.body_response(entry.body)
        self._delete(owner, response_id)
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    def _input_items(self, owner: str, fields: dict[str, Any], room_bytes: int) -> bytes:
        """The input as a run of items. An input that is not valid is left for the worker to refuse."""
        given = bytes(fields.get("input", b"[]"))
        outlines = _decoded(given, list[_ItemOutline]) or []
        too_large = RequestError(
            f"input and the stored items that it names are over the limit of {limits.MAX_BODY_BYTES} bytes",
            field="input",
        )
        if any(outline.is_reference for outline in outlines):
            items: list[Raw] = msgspec.json.decode(given, type=list[Raw])
            outputs: dict[str, list[Raw]] = {}
            for index, outline in enumerate(outlines):
                if outline.is_reference:
                    items[index] = self._item(owner, outline.id or "", f"input[{index}].id", outputs)
            if sum(map(len, items)) > room_bytes:
                raise too_large
            fields["input"] = Raw(given := msgspec.json.encode(items))
        if len(given) > room_bytes:
            raise too_large
        if given.startswith(b'"'):
            return b'{"role":"user","content":%b}' % given
        return given[1:-1].strip() if given.startswith(b"[") else b""

    def _item(self, owner: str, item_id: str, field: str, outputs: dict[str, list[Raw]]) -> Raw:
        """An item's id is its kind, its response's digits and its index."""
        digits, _, index = item_id.partition("_")[2].partition("_")
        if digits not in outputs and (entry := self._entries[owner].get(f"resp_{digits}")):
            outputs[digits] = msgspec.json.decode(entry.body, type=_ResponseOutline).output
        if not (index.isdecimal() and len(index) < 9 and int(index) < len(outputs.get(digits, ()))):
            raise RequestError(f"{field} {item_id[:200]!r} is no item of a stored response", field=field)
        return outputs[digits][int(index)]

    def _entry(self, owner: str, response_id: str, field: str, status: int) -> _Entry:
        if (entry := self._entries[owner].get(response_id)) is None:
            message = f"{field} {response_id[:200]!r} is not found; it was not stored, or has expired or been deleted"
            raise RequestError(message, field=field, status=status)
        return entry

    def _store(self, owner: str, body: bytes, history: tuple[bytes, ...]) -> None:
        response, entries = msgspec.json.decode(body, type=_ResponseOutline), self._entries[owner]
        history = tuple(filter(None, (*history, b",".join(response.output))))
        self._delete(owner, response.id)
        timeout_s = self._config.stored_response_timeout
        expiry = asyncio.get_running_loop().call_later(timeout_s, self._delete, owner, response.id)
        entries[response.id] = _Entry(body, history, len(body) + sum(map(len, history)), expiry)
        total_bytes = sum(entry.size_bytes for entry in entries.values())
        while len(entries) > self._config.max_stored_responses or total_bytes > limits.MAX_STORED_RESPONSE_BYTES:
            total_bytes -= entries[oldest := next(iter(entries))].size_bytes
            self._delete(owner, oldest)

    def _delete(self, owner: str, response_id: str) -> None:
        if entry := self._entries[owner].pop(response_id, None):
            entry.expiry.cancel()


def _decoded(raw: Any, kind: Any) -> Any:
    try:
        return None if raw is None else msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
