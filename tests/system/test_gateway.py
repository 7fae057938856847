"""`baton up` with control-plane keys and with MCP servers over HTTP."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.api import mcp_server
from tests.api.agents import FLAGS, RESPONSES, write_model
from tests.servers import Endpoint, free_port, up, wait_until

pytestmark = [pytest.mark.system, pytest.mark.slow]


@contextmanager
def running_mcp_server(port, sky):
    def listens():
        with socket.socket() as sock:
            return not sock.connect_ex(("127.0.0.1", port))

    with subprocess.Popen(
        [sys.executable, "-P", mcp_server.__file__, str(port)], env=os.environ | {"SKY": sky}
    ) as process:
        try:
            wait_until(listens, 60)
            yield
        finally:
            process.kill()


def test_roles_and_mcp_servers_under_up(tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    servers = [
        {"name": "new", "protocol": "streamable", "url": f"{url}/mcp", "token": "hunter2"},
        {"name": "old", "protocol": "sse", "url": f"{url}/sse", "headers": {"Authorization": "Bearer hunter2"}},
        {"name": "keyless", "protocol": "streamable", "url": f"{url}/mcp?secret=hunter2"},
    ]
    (path := tmp_path / "servers.yaml").write_text(json.dumps({"servers": servers}))
    keys = ("--api-key=plain", "--control-plane-api-keys", "a:A:admin:hunter2a", "u:U:user:hunter2u")
    with up(write_model(tmp_path), *FLAGS, *keys, "--mcp-config-path", path) as server:
        admin, user = Endpoint(server.url, "hunter2a"), Endpoint(server.url, "hunter2u")

        def forecast(label, **fields):
            tool, choice = {"type": "mcp", "server_label": label}, {"name": "forecast"}
            body = {"input": "Rain?", "tools": [tool | fields], "tool_choice": tool | choice, "max_output_tokens": 150}
            status, response = user.call(RESPONSES, body | {"temperature": 0})
            return response["output"][1]["output"] if status == 200 else status

        assert forecast("new") == forecast("old") == 502
        for sky in ("Wet", "Dry"):
            with running_mcp_server(port, sky):
                assert (
                    forecast("new") == forecast("old") == forecast("mine", server_url=f"{url}/mcp") == f"{sky} in Oslo"
                )
                assert forecast("keyless") == 502

        worker = Endpoint(user.worker("decode").url, "plain")
        assert [each.call("/continue_generation", b"")[0] for each in (admin, user, worker)] == [200, 403, 401]
        children = [each.cmdline() for each in psutil.Process(server.process.pid).children(recursive=True)]
        assert "hunter2" not in json.dumps([server.log, children, user.ok("/server_info")])
