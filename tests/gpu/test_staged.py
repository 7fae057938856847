"""The tests of handoffs and tiers from device memory, with a model that needs no hub."""

import pytest

from tests.engine.disagg.test_staged import expected, test_a_handoff_and_a_hit_from_a_folder  # noqa: F401
from tests.gpu.offline import NEEDS_GPU, write_offline

pytestmark = NEEDS_GPU


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_offline("llama", tmp_path_factory.mktemp("tiny"), 2048)
