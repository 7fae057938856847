"""The tests of handoffs and tiers from device memory, with a model that needs no hub."""

import pytest

from tests.engine.disagg.staged import TRANSPORTS, check_handoff_and_storage_hit, cpu_answer
from tests.gpu.offline import NEEDS_GPU, write_offline

pytestmark = NEEDS_GPU


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_offline("llama", tmp_path_factory.mktemp("tiny"), 2048)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return cpu_answer(tiny_model)


@pytest.mark.parametrize(("backend", "transport"), TRANSPORTS)
def test_a_handoff_and_a_hit_from_a_folder(tiny_model, tmp_path, expected, backend, transport):
    check_handoff_and_storage_hit(tiny_model, tmp_path, expected, backend, transport)
