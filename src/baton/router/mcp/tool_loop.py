"""Answers a request that has `mcp` tools in rounds, and joins the rounds into one response.

Each round sends a worker the request and the response's items so far. The router runs the calls that come back,
which a worker marks with the status `calling`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import count
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton import limits
from baton.errors import RequestError
from baton.http import frames, web
from baton.http.dialects import RESPONSES_PATH, Json, dialect_of
from baton.router.fleet.gate import GateTicket
from baton.router.mcp.connection import McpConnection, call_error
from baton.router.proxy.attempt import ForwardedRequest, Frames, error_frame

Ask = Callable[[ForwardedRequest], Frames]


class _ToolFilter(Struct, forbid_unknown_fields=True):
    tool_names: list[str] | None = None


class _McpTool(Struct):
    type: str
    server_label: Annotated[str, Meta(pattern=r"^[\w.-]{1,64}$")]
    server_url: str | None = None
    server_description: str | None = None  # a hint
    allowed_tools: list[str] | _ToolFilter | None = None
    require_approval: str | Json | None = None


class _LoopFields(Struct):
    tools: Annotated[list[Json], Meta(max_length=limits.MAX_TOOLS)]
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None


async def answer(
    connections: Sequence[McpConnection], ask: Ask, request: ForwardedRequest, ticket: GateTicket
) -> Frames:
    """Yields the parts of the answer and then exactly one end, as `ask` does for each round."""
    try:
        # Searching spares other requests a parse of their tools. After a false match, the loop has one round.
        if b'"mcp"' in (tools := msgspec.json.encode(request.fields.get("tools"))):
            if len(tools) > limits.MAX_ROUTED_FIELD_BYTES:
                raise RequestError(f"tools is over the limit of {limits.MAX_ROUTED_FIELD_BYTES} bytes", field="tools")
            received = _ToolLoop(connections, request).run(ask, ticket)
        else:  # the field makes the worker read the `mcp_call` items of earlier responses
            received = ask(replace(request, fields=request.fields | {"relay_output": []}))
        async with aclosing(received):
            async for frame in received:
                yield frame
    except RequestError as error:
        yield error_frame(error)


class _ToolLoop:
    def __init__(self, connections: Sequence[McpConnection], request: ForwardedRequest) -> None:
        self._request = request
        own = {name: request.fields[name] for name in request.fields.keys() & _LoopFields.__struct_fields__}
        self._given = given = web.parse(msgspec.json.encode(own), _LoopFields)
        listed = [(f"tools[{at}]", tool) for at, tool in enumerate(given.tools) if tool.get("type") == "mcp"]
        found = [_read_tool(tool, place, connections) for place, tool in listed]
        self._servers = {tool.server_label: (tool, connection) for tool, connection in found}
        if len(self._servers) < len(found):
            raise RequestError("tools has one server_label twice", field="tools")
        self._calls_left = min(each for each in (given.max_tool_calls, limits.MAX_MCP_CALLS) if each is not None)
        self._head: Json = {}  # the response as its first round began
        self._round: Json = {}  # the latest round's own response
        self._output: list[Json] = []
        self._sequence_numbers = count()

    async def run(self, ask: Ask, ticket: GateTicket) -> Frames:
        for label, (tool, connection) in self._servers.items():
            names = tool.allowed_tools.tool_names if isinstance(tool.allowed_tools, _ToolFilter) else tool.allowed_tools
            listed = await ticket.unless_aborted(connection.list_tools())
            tools = [each for each in listed if names is None or each["name"] in names]
            self._output.append({"type": "mcp_list_tools", "server_label": label, "tools": tools})
        usage: Json = {}
        tokens_left, goes_on, is_cut = self._given.max_output_tokens, True, False
        while goes_on and not is_cut:
            # Once the calls are used up, the model is offered no MCP tool, so the loop ends.
            fields = {"relay_output": self._output, "relay_offers_mcp": self._calls_left > 0}
            fields |= {"stream": True, "max_output_tokens": tokens_left}
            async with aclosing(ask(replace(self._request, fields=self._request.fields | fields))) as received:
                while isinstance(frame := await anext(received), frames.Part):
                    yield msgspec.structs.replace(frame, events=b"".join(self._relayed(frame.events)))
            if frame.status != 200:
                yield frame
                return
            yield _part(*self._relayed(frame.body))
            self._request.record.latest_token_s.clear()  # a tool's time is no gap between tokens
            for item in self._round["output"]:
                self._output.append(item)
                if item["status"] == "calling":
                    yield _part(self._item_event("mcp_call.in_progress", at := len(self._output) - 1))
                    item |= await self._call(item, ticket)
                    item["status"] = "failed" if item["error"] else "completed"
                    yield _part(self._item_event(f"mcp_call.{item['status']}", at), self._item_done(at))
            usage = _sum(usage, self._round["usage"])
            tokens_left = tokens_left and tokens_left - self._round["usage"]["output_tokens"]
            # A call of the client's own tool ends the response, since only the client can answer it.
            goes_on = {item["type"] for item in self._round["output"]} - {"message", "reasoning"} == {"mcp_call"}
            is_cut = self._round["status"] != "completed" or (goes_on and tokens_left == 0)
        status, details = ("incomplete", {"reason": "max_output_tokens"}) if is_cut else ("completed", None)
        whole = self._head | {"status": status, "incomplete_details": details, "output": self._output, "usage": usage}
        encoded = msgspec.json.encode(whole)
        body = self._event(f"response.{status}", response=whole) if self._given.stream else encoded
        yield frames.End(200, body, stored=encoded if whole["store"] else None)

    async def _call(self, item: Json, ticket: GateTicket) -> Json:
        if not self._calls_left:
            return call_error("the response has made as many tool calls as it may")
        self._calls_left -= 1
        _, connection = self._servers[item["server_label"]]
        return await ticket.unless_aborted(connection.call(item["name"], item["arguments"]))

    def _relayed(self, events: bytes) -> Iterator[bytes]:
        """A worker's events, but for those that begin or end its round, or end a call that has not run."""
        for event in (msgspec.json.decode(line[6:]) for line in events.split(b"\n") if line.startswith(b"data: ")):
            if "response" in event:
                self._round = event["response"]
                yield from () if self._head else self._begin()
            elif event.get("item", {}).get("status") != "calling":
                yield self._event(**event)

    def _begin(self) -> Iterator[bytes]:
        """This waits for the worker's first event, so that a refused request gets a status and not an event."""
        tools = self._round["tools"] + [tool for tool in self._given.tools if tool.get("type") == "mcp"]
        self._head = self._round | {"tools": tools, "max_tool_calls": self._given.max_tool_calls}
        yield from (self._event(f"response.{name}", response=self._head) for name in ("created", "in_progress"))
        for at, listing in enumerate(self._output):
            listing["id"] = f"mcpl_{self._head['id'].removeprefix('resp_')}_{at}"  # the form that the store looks up
            yield self._event("response.output_item.added", output_index=at, item=listing | {"tools": []})
            yield from (self._item_event(f"mcp_list_tools.{name}", at) for name in ("in_progress", "completed"))
            yield self._item_done(at)

    def _item_event(self, name: str, index: int) -> bytes:
        return self._event(f"response.{name}", item_id=self._output[index]["id"], output_index=index)

    def _item_done(self, index: int) -> bytes:
        return self._event("response.output_item.done", output_index=index, item=self._output[index])

    def _event(self, type: str, **fields: object) -> bytes:
        event = {"type": type, **fields, "sequence_number": next(self._sequence_numbers)}
        return dialect_of(RESPONSES_PATH).frame(event)


def _read_tool(fields: Json, place: str, connections: Sequence[McpConnection]) -> tuple[_McpTool, McpConnection]:
    """A request's URL only selects among the listed servers, and is never dialled."""
    if unknown := [name for name, value in fields.items() if value and name not in _McpTool.__struct_fields__]:
        field = f"{place}.{unknown[0][:200]}"
        raise RequestError(f"{field} is not supported; servers and their keys come from --mcp-config-path", field=field)
    tool: _McpTool = web.convert_field(fields, _McpTool, place)
    if tool.require_approval not in (None, "never"):
        field = f"{place}.require_approval"
        raise RequestError(f"{field} must be never, since approvals are not supported", field=field)
    for each in connections:
        if (each.url == tool.server_url.rstrip("/")) if tool.server_url else (each.server.name == tool.server_label):
            return tool, each
    field = f"{place}.{'server_url' if tool.server_url else 'server_label'}"
    raise RequestError(f"{field} names no server in the router's --mcp-config-path", field=field)


def _sum(total: Json, usage: Json) -> Json:
    return {
        name: _sum(total.get(name, {}), value) if isinstance(value, dict) else total.get(name, 0) + value
        for name, value in usage.items()
    }


def _part(*events: bytes) -> frames.Part:
    return frames.Part(0, None, b"".join(events), 0, 0)
