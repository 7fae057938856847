import pytest

from tests.system.loopback import pytest_with


@pytest.mark.system
def test_real_workers_on_mooncake_store(tiny_model):
    """Writing `tiny_model` has fetched the tokenizer, which cannot be done in the namespace."""
    pytest_with("mooncake", "tests/engine/hicache/test_shared_stores.py")
