"""The real sglang-router, over HTTP, in front of a prefill and a decode worker."""

import pytest

from tests import routers
from tests.servers import REAL_MODEL


@pytest.fixture(scope="module")
def pair():
    with routers.local_pair() as pair:
        yield pair


@pytest.fixture(scope="module")
def router(pair):
    with routers.in_front_of(pair, routers.SGLANG_ROUTER) as router:
        yield router


def test_it_learns_the_model_and_the_roles(router):
    found = {(each["worker_type"], each["model_id"]) for each in router.ok("/workers")["workers"]}
    assert found == {("prefill", REAL_MODEL), ("decode", REAL_MODEL)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", routers.REQUESTS)
def test_answers_equal_the_plain_workers(router, pair, plain, name, stream):
    routers.check_answer(router, pair.decode, plain, name, stream)


def test_a_bad_request_is_refused_at_once(router, pair):
    routers.check_bad_request(router, pair)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_both_workers(router, pair, stream):
    routers.check_leaving(router, pair, stream)
