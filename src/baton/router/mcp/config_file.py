"""Reads --mcp-config-path, in SGLang's form."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from baton.config import Key
from baton.errors import SetupError
from baton.runtime import net

logger = logging.getLogger(__name__)


class ListedServer(Struct, kw_only=True, forbid_unknown_fields=True, tag_field="protocol"):
    name: str
    required: bool = False
    proxy: None = None


class StdioServer(ListedServer, tag="stdio"):
    command: str
    args: list[str] = []
    envs: dict[str, str] = {}


class StreamableServer(ListedServer, tag="streamable"):
    url: str
    token: Key | None = None
    headers: dict[Key, str] = {}


class SseServer(StreamableServer, tag="sse"):
    pass


class _McpFile(Struct, forbid_unknown_fields=True):
    servers: list[StdioServer | StreamableServer | SseServer]
    pool: Any = None
    inventory: Any = None
    proxy: None = None


def read_servers(path: str) -> list[StdioServer | StreamableServer]:
    """No error quotes the file, since it holds tokens."""
    try:
        listed = msgspec.convert(yaml.safe_load(Path(path).expanduser().read_bytes()), _McpFile)
    except OSError as error:
        raise SetupError(f"cannot read {path!r}: {error.strerror}; give --mcp-config-path a YAML file") from None
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}," if (mark := getattr(error, "problem_mark", None)) else ""
        raise SetupError(f"{path}{line} is not YAML; mend it, and save it as UTF-8") from None
    except msgspec.ValidationError as error:
        if str(error).endswith(".proxy`"):
            raise SetupError(f"{path}: proxy is not supported; set HTTPS_PROXY and NO_PROXY") from None
        raise SetupError(f"{path} is not valid: {error}; see docs/agents.md for its keys") from None
    for server in listed.servers:
        if sum(each.name == server.name for each in listed.servers) > 1:
            raise SetupError(f"{path} has two servers named {server.name!r}; give each its own name")
        if isinstance(server, StreamableServer):
            try:
                net.host_of(server.url)
            except SetupError:
                raise SetupError(f"{path}: the url of {server.name!r} is not valid; give an http(s):// URL") from None
    if listed.pool or listed.inventory:
        logger.info("%s: pool and inventory have no effect: each server has one session, and no tools are cached", path)
    return listed.servers
