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


@pytest.fixture(params=list(_native.Tuning), ids=lambda tuning: tuning.name)
def tuning(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Runs the test once for each way of reading weights, whoever made this processor."""
    monkeypatch.setattr(_native, "best_tuning", lambda: request.param)
