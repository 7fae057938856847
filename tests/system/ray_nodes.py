"""A real Ray cluster for tests, in a network namespace that has only loopback.

Ray listens on every interface and calls outside addresses, so of the tests only this module imports it, in a process of
its own in that namespace. The process takes one command a line on its standard input.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil

from tests.namespaces import Host

HEAD_CPUS = 2


class RayCluster:
    def __init__(self, host, environment, process):
        self.host = host
        self.environment = environment  # for whatever joins it
        self._process = process
        self.address = self.ask("address")

    def ask(self, command, *arguments):
        """Calls a method of `_Nodes`."""
        print(json.dumps([command, *arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    @contextmanager
    def node(self, cpus):
        """Another node, for the length of the block unless it is lost sooner."""
        node_id = self.ask("add", cpus)
        try:
            yield node_id
        finally:
            self.ask("lose", node_id)


@contextmanager
def ray_cluster():
    """A head alone."""
    host = Host(f"baton-{uuid.uuid4().hex[:8]}-ray", "127.0.0.1")
    with ExitStack() as stack:
        subprocess.run(["ip", "netns", "add", host.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", host.name], check=True)
        subprocess.run(["ip", "-n", host.name, "link", "set", "lo", "up"], check=True)
        home = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, since Ray puts sockets in it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata addresses
        with host.entered():
            sink = stack.enter_context(HTTPServer(("127.0.0.1", 0), _Sink))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        stack.callback(sink.shutdown)
        environment = os.environ | {
            "HOME": home,
            "HF_HUB_CACHE": f"{home}/no models",
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # nodes take loopback addresses
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}",  # a head sends one report even so
        }
        process = subprocess.Popen(
            [*host.prefix, sys.executable, "-m", "tests.system.ray_nodes"],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        yield RayCluster(host, environment, stack.enter_context(process))


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response_only(200)
        self.end_headers()


class _Nodes:
    def __init__(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not run on an open network"
        import ray.cluster_utils

        self._ray = ray
        self._sizes = {"num_gpus": 0, "object_store_memory": 100_000_000}
        head = {"include_dashboard": False, "node_ip_address": "127.0.0.1", "num_cpus": HEAD_CPUS, **self._sizes}
        # By default Ray takes 15 s to give up on a node.
        head["_system_config"] = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 400}
        self._cluster = ray.cluster_utils.Cluster(initialize_head=True, head_node_args=head)
        self._added = {}
        ray.init(self._cluster.address, log_to_driver=False)

    def address(self):
        return self._cluster.address

    def add(self, cpus):
        node = self._cluster.add_node(node_ip_address="127.0.0.2", num_cpus=cpus, **self._sizes)
        self._added[node.node_id] = node
        return node.node_id

    def lose(self, node_id, is_whole=True):
        """As if its power were cut, so that nothing on it has time to say so. Or else its Ray alone is killed."""
        if node := self._added.pop(node_id, None):
            [raylet] = (psutil.Process(each.process.pid) for each in node.all_processes["raylet"])
            for process in [raylet, *raylet.children(recursive=True)] if is_whole else [raylet]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._cluster.remove_node(node, allow_graceful=False)

    def groups(self):
        """For each placement group that has not been removed, the nodes of its bundles."""
        table = self._ray.util.placement_group_table().values()
        return [list(group["bundles_to_node_id"].values()) for group in table if group["state"] != "REMOVED"]

    def workloads(self):
        """The process ids of the live actors, and of all that they have started."""
        table = self._ray._private.state.actors(actor_state_name="ALIVE")  # the public way needs the dashboard
        actors = [psutil.Process(entry["Pid"]) for entry in table.values()]
        return [each.pid for actor in actors for each in (actor, *actor.children(recursive=True))]

    def close(self):
        self._ray.shutdown()
        self._cluster.shutdown()


if __name__ == "__main__":
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray prints
    nodes = _Nodes()
    try:
        for line in sys.stdin:
            name, *values = json.loads(line)
            print(json.dumps(getattr(nodes, name)(*values)), file=replies, flush=True)
    finally:
        nodes.close()
