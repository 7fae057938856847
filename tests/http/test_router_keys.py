"""A router's keys keep its callers apart even if its workers have no keys."""

import json
import os
from contextlib import ExitStack

import pytest

from baton.config import AccessConfig
from baton.http.access import KEY_STATUS_HEADER, AccessControl
from tests.fleets import SMALL
from tests.http.issuers import AUDIENCE, LocalIssuer
from tests.servers import Endpoint, Server, serve, wait_until

PROMPT = {"input_ids": list(range(100, 181)), "sampling_params": {"max_new_tokens": 1}}


@pytest.fixture(scope="module")
def worker(tiny_model):
    with serve(tiny_model, *SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def issuer():
    with LocalIssuer() as issuer:
        yield issuer


@pytest.fixture(scope="module")
def router(worker, issuer):
    flags = ("--api-key=alice,bob", "--admin-api-key=root", "--control-plane-audit-enabled", "--log-level=warning")
    tokens = ("--jwt-issuer", issuer.url, "--jwt-audience", AUDIENCE, "--jwt-role-mapping", "Ops=admin")
    keys = {"BATON_CONTROL_PLANE_API_KEYS": "ci:CI Pipeline:admin:ci:secret, mon:Monitoring:user:mon-secret"}
    with Server("route", "--worker-urls", worker.url, *flags, *tokens, env=os.environ | keys) as router:
        yield router


@pytest.fixture(params=["own keys", "principals"])
def callers(request, router, issuer):
    """Two users and an admin."""
    keys = ("alice", "bob", "root") if request.param == "own keys" else (issuer.token(), "mon-secret", "ci:secret")
    return [Endpoint(router.url, key) for key in keys]


def test_a_renewed_token_keeps_its_sessions(router, issuer):
    session = Endpoint(router.url, issuer.token()).ok("/open_session", {})
    body = {"input_ids": [7], "sampling_params": {"max_new_tokens": 1}, "session_params": {"id": session}}
    assert Endpoint(router.url, issuer.token(sub="ben")).call("/generate", body)[0] in (400, 404)
    Endpoint(router.url).ok("/generate", body, headers={"x-api-key": issuer.token("rsa")})


def test_admin_calls_need_the_role_and_are_audited(router, worker, issuer):
    calls = [
        ("ci:secret", 200, "'key:ci' (CI Pipeline, admin)"),
        (issuer.token(roles=["Ops"]), 200, "'jwt:ann' (admin)"),
        ("root", 200, "'--admin-api-key' (admin)"),
        ("mon-secret", 403, "'key:mon' (Monitoring, user)"),
        (issuer.token(roles=["admin"]), 403, "'jwt:ann' (user)"),
        (issuer.token(roles=["Ops"], exp=1), 401, "no known key"),
        (None, 401, "no known key"),
    ]
    for number, (key, status, who) in enumerate(calls):
        headers = {"X-Request-ID": f"call{number}"}
        assert Endpoint(router.url, key).call("/continue_generation", b"", headers=headers)[0] == status
        assert (
            f"audit: request call{number} POST '/continue_generation' from 127.0.0.1 with {who}: {status}" in router.log
        )
    shown = router.log + worker.log + json.dumps(Endpoint(router.url, "mon-secret").ok("/server_info"))
    assert "secret" not in shown and "eyJ" not in shown


@pytest.mark.parametrize("path", ["../../flush_cache", "%2e%2e/%2e%2e/flush_cache", "..%2F..%2Fflush_cache"])
def test_a_models_name_does_not_lead_to_an_admin_route(callers, path):
    status, body = callers[1].call(f"/v1/models/{path}")
    assert status == 404 and "../../flush_cache" in body["error"]["message"]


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
