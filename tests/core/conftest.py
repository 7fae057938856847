import random

import pytest

from tests.simulator.cluster import Cluster


@pytest.fixture
def cluster():
    return Cluster(random.Random(0))
