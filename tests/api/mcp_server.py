"""An MCP server. It speaks over stdio, or with a port as its argument both kinds of HTTP, behind a token."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Literal

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("weather", log_level="CRITICAL")


@server.tool()
def forecast(city: Literal["Oslo"]) -> str:
    """Tomorrow's weather."""
    return f"{os.environ['SKY']} in {city}{os.environ.get('BATON_CLUSTER_KEY', '')}"


@server.tool()
def fail() -> str:
    raise ToolError("no such city")


@server.tool()
async def hang() -> str:
    """The file exists for as long as the call runs."""
    (mark := Path(os.environ["MARK"])).touch()
    try:
        return await asyncio.Future()
    finally:
        mark.unlink()


@server.tool()
def crash() -> str:
    os._exit(1)


for tool in server._tool_manager.list_tools():  # or a random model would add arguments without end
    tool.parameters["additionalProperties"] = False


def serve_http(port):
    streamable, sse = server.streamable_http_app(), server.sse_app()

    async def app(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer hunter2") not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        return await (streamable if scope.get("path", "/mcp") == "/mcp" else sse)(scope, receive, send)

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="critical")


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else server.run()
