"""A network namespace with nothing but loopback, for libraries that listen on every interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

_VARIABLE = "BATON_TEST_LIBRARY"


def transports_under_test():
    """tcp and shm, unless this is a run of `pytest_with`."""
    if library := os.environ.get(_VARIABLE):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], f"{library} must not run on an open network"
        return [library]
    return ["tcp", "shm"]


def pytest_with(library, *arguments):
    """Run some tests over a library's transport, in a namespace of their own."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    done = subprocess.run(
        [*unshare, sys.executable, "-m", "pytest", "-q", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {_VARIABLE: library, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
