import pytest

from tests.images.reference import Reference, write_idefics3


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def reference(seeing_model):
    return Reference(seeing_model)
