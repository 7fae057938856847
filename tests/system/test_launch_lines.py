import pytest

from tests.system.loopback import pytest_with


@pytest.mark.system
@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_sglangs_documented_lines(tiny_model):
    """Writing `tiny_model` has fetched the tokenizer, which cannot be done in the namespace."""
    pytest_with("launch lines", "tests/system/launching.py")
