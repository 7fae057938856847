import pytest

from tests.images.reference import Reference, write_idefics3


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def reference(vision_model):
    return Reference(vision_model)
