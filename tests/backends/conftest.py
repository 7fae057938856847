import pytest

from baton.backends.cpu import _native
from tests.backends.bench import Bench


@pytest.fixture
def bench() -> Bench:
    return Bench()


@pytest.fixture(params=list(_native.instruction_sets()))
def instruction_set(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Runs the test once for each instruction set that this processor has."""
    monkeypatch.setenv("BATON_CPU_ISA", request.param)
    return request.param
