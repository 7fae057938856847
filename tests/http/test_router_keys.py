"""A router's keys keep its callers apart even if its workers have no keys."""

import json
from contextlib import ExitStack

import pytest

from baton.config import AccessConfig
from baton.http.access import KEY_STATUS_HEADER, AccessControl
from tests.fleets import SMALL
from tests.servers import Endpoint, Server, serve, wait_until

PROMPT = {"input_ids": list(range(100, 181)), "sampling_params": {"max_new_tokens": 1}}


@pytest.fixture(scope="module")
def worker(tiny_model):
    with serve(tiny_model, *SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def callers(worker):
    with Server("route", "--worker-urls", worker.url, "--api-key=alice,bob", "--admin-api-key=root") as router:
        yield [Endpoint(router.url, key) for key in ("alice", "bob", "root")]


def test_each_key_has_its_own_cache(callers):
    assert [each.ok("/generate", PROMPT)["meta_info"]["cached_tokens"] for each in callers * 2] == [0] * 3 + [80] * 3


def test_a_key_aborts_its_own_requests_and_the_admin_any(worker, callers):
    alice, bob, root = callers
    body = {"input_ids": [7], "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}
    for aborter, finishes in ((bob, ["length", "abort"]), (root, ["abort", "abort"])):
        root.ok("/pause_generation", b"")
        with ExitStack() as stack:
            sent = [stack.enter_context(each.send_only("/generate", body)) for each in (alice, bob)]
            wait_until(lambda: worker.stats()["waiting_requests"] == 2)
            aborter.ok("/abort_request", {"abort_all": True}, headers={KEY_STATUS_HEADER: "admin"})
            root.ok("/continue_generation", b"")
            assert [json.load(each.getresponse())["meta_info"]["finish_reason"]["type"] for each in sent] == finishes


@pytest.mark.parametrize("flag", [None, True, False])
@pytest.mark.parametrize("api_keys", ["a", "a,b"])
def test_a_worker_without_keys_sees_the_callers_that_it_would_with_them(api_keys, flag):
    keys = AccessConfig(api_key=api_keys, admin_api_key="r")
    router, keyed = AccessControl(keys, "0.0.0.0"), AccessControl(keys, "127.0.0.1", flag)
    local, remote = (AccessControl(AccessConfig(), host, flag) for host in ("127.0.0.1", "0.0.0.0"))
    for authorization in ("Bearer a", "Bearer r"):
        status = router.check_key("inference", authorization).key_status
        expected = keyed.check_key("inference", authorization)
        assert local.check_key("inference", authorization, key_status=status) == expected
        assert remote.check_key("inference", authorization, key_status=status) == ("", expected.tenant, False)
    assert not keyed.check_key("inference", "Bearer a", key_status="admin").is_admin


def test_an_image_on_a_page_opens_no_session(worker):
    browser = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}
    assert worker.call("/open_session", headers=browser)[0] == 403
    worker.ok("/open_session")
