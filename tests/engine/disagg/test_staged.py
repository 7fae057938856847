"""KV handoffs and cache tiers through staging buffers, with the PyTorch backend."""

import pytest

from tests.engine.disagg.staged import TRANSPORTS, check_handoff_and_storage_hit, cpu_answer

pytestmark = [pytest.mark.system, pytest.mark.slow]


@pytest.fixture(scope="module")
def expected(tiny_model):
    return cpu_answer(tiny_model)


@pytest.mark.parametrize(("backend", "transport"), TRANSPORTS)
def test_a_handoff_and_a_hit_from_a_folder(tiny_model, tmp_path, expected, backend, transport):
    check_handoff_and_storage_hit(tiny_model, tmp_path, expected, backend, transport)
