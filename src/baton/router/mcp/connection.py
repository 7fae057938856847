"""The session with one MCP server. Needs the mcp extra."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2
import mcp
import msgspec
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from baton import limits
from baton.errors import RequestError, SetupError
from baton.http.dialects import Json
from baton.router.mcp.config_file import SseServer, StdioServer, StreamableServer, read_servers

logger = logging.getLogger(__name__)
logging.getLogger("mcp").setLevel(logging.CRITICAL)  # it logs tracebacks and URLs for failures that are logged here

_CONNECT_TIMEOUT_S = 60.0  # a command such as npx may download the server first
_INVALID_PARAMS, _INTERNAL_ERROR = -32602, -32603  # JSON-RPC's codes


class McpConnection:
    """All requests share the session. It is opened again when a request finds it broken."""

    def __init__(self, server: StdioServer | StreamableServer) -> None:
        self.server = server
        self.url = server.url.rstrip("/") if isinstance(server, StreamableServer) else None
        self._open()

    async def client(self) -> mcp.Client:
        if self.holder.done() or self.holder.cancelling():
            self._open()
        if (client := await asyncio.shield(self._opened)) is None:
            message = f"the MCP server {self.server.name!r} cannot be reached; the router's log says why"
            raise RequestError(message, status=502)
        return client

    async def list_tools(self, *, may_retry: bool = True) -> list[Json]:
        client, holder, cursor = await self.client(), self.holder, None
        tools: list[Json] = []
        try:
            async with asyncio.timeout(limits.MAX_MCP_CALL_SECONDS):
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools += (
                        each.model_dump(include={"name", "description", "input_schema"}, by_alias=False)
                        for each in page.tools
                    )
                    if not (cursor := page.next_cursor):
                        return tools
        except Exception as error:
            if not holder.cancelling():
                holder.cancel()
            if may_retry and not isinstance(error, TimeoutError):  # the server may have restarted
                return await self.list_tools(may_retry=False)
            message = f"the MCP server {self.server.name!r} does not list its tools: {_reason(error)}"
            raise RequestError(message, status=502) from None

    async def call(self, name: str, arguments: str) -> Json:
        """The `output` or `error` of an `mcp_call` item. A call is never retried, since it may have had its effect."""
        try:
            async with asyncio.timeout(limits.MAX_MCP_CALL_SECONDS):
                result = await (await self.client()).call_tool(name, msgspec.json.decode(arguments or "{}", type=Json))
        except msgspec.DecodeError:
            return call_error("the arguments are not a JSON object", _INVALID_PARAMS)
        except Exception as error:  # the model is told, and may go on without the tool
            return call_error(_reason(error), error.code if isinstance(error, mcp.MCPError) else _INTERNAL_ERROR)
        text = "\n".join(map(_text, result.content))
        if not text and result.structured_content is not None:
            text = msgspec.json.encode(result.structured_content).decode()
        if len(text) > limits.MAX_MCP_OUTPUT_CHARS:
            return call_error(f"the result is over the limit of {limits.MAX_MCP_OUTPUT_CHARS} characters")
        return {"error": {"type": "mcp_tool_execution_error", "content": text}} if result.is_error else {"output": text}

    def _open(self) -> None:
        self._opened: asyncio.Future[mcp.Client | None] = asyncio.get_running_loop().create_future()
        self.holder = asyncio.create_task(self._hold(self._opened))

    async def _hold(self, opened: "asyncio.Future[mcp.Client | None]") -> None:
        """The library's sessions must be entered and left in one task."""
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S) as timeout, AsyncExitStack() as stack:
                client = mcp.Client(await self._transport(stack), cache=None, validate_tool_results=False)
                opened.set_result(await stack.enter_async_context(client))
                timeout.reschedule(None)
                await asyncio.Future()
        except Exception as error:
            logger.warning("there is no session with the MCP server %r: %s", self.server.name, _reason(error))
        finally:
            if not opened.done():
                opened.set_result(None)

    async def _transport(self, stack: AsyncExitStack) -> Any:
        if isinstance(server := self.server, StdioServer):  # it inherits few variables, and so none of Baton's keys
            return mcp.StdioServerParameters(command=server.command, args=server.args, env=server.envs)
        headers = server.headers | ({"Authorization": f"Bearer {server.token}"} if server.token else {})
        if isinstance(server, SseServer):
            return sse_client(server.url, headers)
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=limits.MAX_MCP_CALL_SECONDS))
        return streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)


@asynccontextmanager
async def connected(path: str) -> AsyncIterator[list[McpConnection]]:
    connections = list(map(McpConnection, read_servers(path)))
    try:
        for connection in (each for each in connections if each.server.required):
            try:
                await connection.client()
            except RequestError as error:
                raise SetupError(f"{error.message}. Start it, or give it `required: false` in {path}") from None
        yield connections
    finally:
        for connection in connections:
            connection.holder.cancel()
        await asyncio.gather(*(each.holder for each in connections), return_exceptions=True)


def call_error(message: str, code: int = _INTERNAL_ERROR) -> Json:
    return {"error": {"type": "mcp_protocol_error", "code": code, "message": message}}


def _text(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None)
    return text if isinstance(text, str) else f"[{part.type} left out]"


def _reason(error: BaseException) -> str:
    """An HTTP error's own text has the URL, which may hold a secret."""
    if isinstance(error, BaseExceptionGroup):
        return _reason(error.exceptions[0])
    if isinstance(error, httpx2.HTTPStatusError):
        return f"its status is {error.response.status_code}"
    return "no answer in time" if isinstance(error, TimeoutError) else str(error)[:1000] or type(error).__name__
