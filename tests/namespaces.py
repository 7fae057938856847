"""Two hosts on one machine: network namespaces joined by one link, with no route to anything else. Needs root."""

import ctypes
import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.servers import BATON, Server

_CLONE_NEWNET = 0x40000000
_LINK = "wire"


def _ip(*arguments):
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, f"ip {' '.join(arguments)}: {done.stderr}"


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def prefix(self):
        """Runs the command that follows on this host, under the same process id."""
        return ("env", "HF_HUB_OFFLINE=1", "nsenter", f"--net={self._path}")

    @property
    def _path(self):
        return Path("/run/netns", self.name)

    def cut(self):
        """Drops all traffic between the hosts. Each still reaches its own addresses."""
        _ip("-n", self.name, "link", "set", _LINK, "down")

    def mend(self):
        _ip("-n", self.name, "link", "set", _LINK, "up")

    @contextmanager
    def entered(self):
        """Sockets that this thread opens meanwhile are this host's, as are the threads and processes that it starts."""
        with Path("/proc/thread-self/ns/net").open() as outside, self._path.open() as inside:
            _join(inside)
            try:
                yield self
            finally:
                _join(outside)


@contextmanager
def two_hosts():
    run = uuid.uuid4().hex[:8]
    first, second = hosts = [Host(f"baton-{run}-{number}", f"10.77.0.{number}") for number in (1, 2)]
    with ExitStack() as stack:
        for host in hosts:
            _ip("netns", "add", host.name)
            stack.callback(_ip, "netns", "delete", host.name)
        _ip("-n", first.name, "link", "add", _LINK, "type", "veth", "peer", "name", _LINK, "netns", second.name)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", _LINK)
            _ip("-n", host.name, "link", "set", "lo", "up")
            host.mend()
        yield first, second


def launch(host, *arguments, port=None, command=BATON):
    """A server on this host. It has the product's timeouts, so that it notices a cut link or a frozen peer."""
    server = Server(*arguments, "--host", host.address, command=(*host.prefix, *command), port=port, patient=False)
    server.url = f"http://{host.address}:{server.port}"
    return server
