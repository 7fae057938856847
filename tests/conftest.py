import pytest
from hypothesis import settings

from tests.servers import REAL_MODEL, serve, up

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.checkpoints import write_tiny_llama

    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def plain():
    """The reference: one worker on one thread that takes one whole request at a time and reuses nothing."""
    flags = "--threads 1 --max-running-requests 1 --chunked-prefill-size -1 --max-total-tokens 8192"
    with serve(REAL_MODEL, *flags.split(), "--disable-radix-cache", "--disable-overlap-schedule") as server:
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
