"""Mooncake and NIXL, the real libraries, held to the same tests as tcp and shm."""

import pytest

from tests.system.loopback import pytest_with

pytestmark = [pytest.mark.system, pytest.mark.parametrize("library", ["mooncake", "nixl"])]


def test_the_transport_contract(library):
    pytest_with(library, "tests/transport/test_contract.py")


def test_real_workers(library, plain):
    """Starting `plain` has fetched the model, which cannot be done in the namespace."""
    pytest_with(library, "tests/engine/disagg/test_transports.py::TestEveryTransport")
