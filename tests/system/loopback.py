"""A network namespace with nothing but loopback, for libraries that listen on every interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

_VARIABLE = "BATON_TEST_LIBRARY"


def require_loopback_only(library):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], f"{library} must not run on an open network"


def library_under_test():
    """None, unless this is a run of `pytest_with`."""
    if library := os.environ.get(_VARIABLE):
        require_loopback_only(library)
    return library


def transports_under_test():
    library = library_under_test()
    return [library] if library else ["tcp", "shm"]


def pytest_with(library, *arguments):
    """Run some tests over a library's transport or store, in a namespace of their own."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    done = subprocess.run(
        [*unshare, sys.executable, "-m", "pytest", "-q", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {_VARIABLE: library, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
