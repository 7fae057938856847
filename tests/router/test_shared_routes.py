"""A router and a worker serve one table of routes."""

import subprocess
import sys

import pytest

from baton.api import endpoints
from tests.servers import Server, wait_until


def test_a_router_describes_its_routes_with_no_worker_up():
    router = Server("route")
    try:
        document = wait_until(lambda: is_listening(router) and router.ok("/openapi.json"), 60)
    finally:
        router.stop()
    chat = document["paths"]["/v1/chat/completions"]["post"]
    assert chat["requestBody"]["content"]["application/json"]["schema"] == {"$ref": "#/components/schemas/ChatBody"}
    assert "messages" in document["components"]["schemas"]["ChatBody"]["required"]
    assert all(operation["summary"] for methods in document["paths"].values() for operation in methods.values())


def is_listening(server):
    try:
        return server.call("/workers")[0] == 200
    except OSError:
        return False


def test_an_endpoint_without_a_handler_is_an_error():
    handlers = {endpoint.path: print for endpoint in endpoints.ENDPOINTS if endpoint.path != "/health"}
    with pytest.raises(ValueError, match="/health, /typo"):
        endpoints.bind(handlers | {"/typo": print})


def test_the_router_starts_without_importing_the_engine():
    code = "import sys, baton.router.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "baton.api.endpoints" in loaded and "baton.engine" not in loaded
