import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """An end with a pool on a device is slow to start again, so killing and freezing it is left to the system tests."""
    for item in items:
        if item.name.endswith("-device]") and ("_killed_" in item.name or "_frozen_" in item.name):
            item.add_marker(pytest.mark.system)
