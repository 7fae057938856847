from functools import cache

import pytest
from hypothesis import settings

from tests.servers import PLAIN_FLAGS, REAL_MODEL, serve, up

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.checkpoints import write_tiny_llama

    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    from tests.checkpoints import write_tiny

    return cache(lambda family: write_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def plain():
    with serve(REAL_MODEL, *PLAIN_FLAGS) as server:
        yield server


@pytest.fixture(scope="session")
def unified():
    with serve(REAL_MODEL) as server:
        yield server


@pytest.fixture(scope="session")
def split():
    with up(REAL_MODEL) as server:
        yield server


@pytest.fixture(scope="session", params=["unified", "split"])
def server(request):
    return request.getfixturevalue(request.param)
