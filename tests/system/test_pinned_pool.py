"""Updates and releases on workers whose pool Mooncake or NIXL has registered."""

import pytest

from tests.system.loopback import pytest_with


@pytest.mark.system
@pytest.mark.parametrize("library", ["mooncake", "nixl"])
def test_real_workers(library, tiny_model):
    """Writing `tiny_model` has fetched the tokenizer, which cannot be done in the namespace."""
    pytest_with(library, "tests/engine/admin/test_weights.py::test_workers_with_unlike_weights_refuse_a_handoff")
