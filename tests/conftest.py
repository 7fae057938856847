import atexit
import gc
import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

from baton.runtime.garbage import collection_paused
from tests.servers import PLAIN_FLAGS, REAL_MODEL, serve, up

# The idle threads of PyTorch and NumPy would otherwise spin, on cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if find_spec("triton") and not Path("/dev/nvidiactl").exists():
    # Triton decides on its first import whether to interpret, and transformers may be the one to import it.
    with patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton.language  # noqa: F401


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import a million lasting objects, which each full garbage collection would otherwise walk."""
    with collection_paused():
        collected = yield
        gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked
    return collected


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Slow modules start first, so that no xdist worker is left with one while the others stand idle."""
    items.sort(key=lambda item: not item.getparent(pytest.Module).get_closest_marker("slow"))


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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Each family's plain checkpoint, to be read only."""
    from tests.checkpoints import write_tiny
    from tests.models.reference import VOCAB_SIZE

    return cache(lambda family: write_tiny(family, tmp_path_factory.mktemp(family), vocab_size=VOCAB_SIZE))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return lambda family: shutil.copytree(tiny(family), tmp_path / family)
