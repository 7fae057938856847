import pytest

from baton.checkpoint.checkpoint import open_checkpoint
from baton.text.tokenizer import Tokenizer
from tests.servers import REAL_MODEL


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer(open_checkpoint(REAL_MODEL).path)
