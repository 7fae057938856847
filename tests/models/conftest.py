import shutil
from functools import cache

import pytest

from tests.checkpoints import write_tiny
from tests.models.reference import VOCAB_SIZE


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Each family's plain checkpoint, to be read only."""
    return cache(lambda family: write_tiny(family, tmp_path_factory.mktemp(family), vocab_size=VOCAB_SIZE))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return lambda family: shutil.copytree(tiny(family), tmp_path / family)
