"""No caller reaches another's sessions, requests or cache, and no web page reaches the server."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from baton.config import AccessConfig
from baton.errors import RequestError
from baton.http.access import CALLER_HEADER, AccessControl, key_digest
from tests.servers import BATON, Endpoint, serve, up, wait_until

SMALL = ("--threads=1", "--max-total-tokens=4096")
PROMPT = {"input_ids": list(range(100, 181)), "sampling_params": {"max_new_tokens": 1}}
BROWSER = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}
FOREIGN = {"Origin": "http://other.example", "Content-Type": "text/plain"}


@pytest.fixture(scope="module")
def keyless(tiny_model):
    flags = ("--allowed-hosts", "Proxy.example:443", "--allowed-origins", "https://app.example:443/")
    with up(tiny_model, *SMALL, *flags) as server:
        yield server


@pytest.fixture(scope="module", params=[serve, up])
def keyed(request, tiny_model):
    with request.param(tiny_model, *SMALL, "--api-key=alice,bob", "--admin-api-key=root", "--max-sessions=2") as server:
        yield [Endpoint(server.url, key) for key in ("alice", "bob", "root")]


def operations(endpoint):
    for path, methods in endpoint.ok("/openapi.json")["paths"].items():
        if path not in ("/health", "/metrics", "/") and not path.endswith((".js", ".css", ".svg")):
            yield from ((method.upper(), path.replace("{", "").replace("}", "")) for method in methods)


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        (FOREIGN, "--allowed-origins"),
        ({"Origin": "null"}, "--allowed-origins"),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, "--allowed-origins"),
        ({"Sec-Fetch-Site": "cross-site"}, "--allowed-origins"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "--allowed-hosts"),
        ({"Host": "localhost.other.example:80", "Sec-Fetch-Site": "same-origin"}, "--allowed-hosts"),
    ],
)
def test_another_site_reaches_no_route(keyless, headers, flag):
    for endpoint in (keyless, keyless.worker("decode")):
        for method, path in operations(endpoint):
            status, reply = endpoint.call(path, b"{}", method=method, headers=headers)
            assert status == 403 and flag in reply["error"]["message"], (method, path)
        assert endpoint.call("/health", headers=headers)[0] == 200
    assert keyless.call("/", headers=headers)[0] == 200  # a link to the dashboard


def test_a_browser_that_does_not_say_where_a_get_is_from_changes_nothing(keyless):
    assert keyless.call("/flush_cache", headers=BROWSER)[0] == 403
    assert keyless.call("/flush_cache", headers=BROWSER | {"Sec-Fetch-Site": "none"})[0] == 200
    assert keyless.call("/v1/models", headers=BROWSER)[0] == 200


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": host} for host in ("localhost:1", "LOCALHOST.", "a.localhost", "[::1]:8", "192.0.2.1")),
        {"Host": "host.docker.internal:8000"},
        {"Host": "localhost:8000", "Origin": "http://localhost:8000"},
        {"Host": "proxy.example", "Origin": "https://proxy.example"},
        {"Origin": "https://renaming-proxy.example", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"},
    ],
)
def test_own_names_and_pages_pass(keyless, headers):
    keyless.ok("/generate", PROMPT, headers=headers)


def test_with_keys_any_host_passes_and_no_other_site(keyed):
    keyed[0].ok("/v1/models", headers={"Host": "proxy.example"})
    assert keyed[0].call("/generate", PROMPT, headers=FOREIGN)[0] == 403


@pytest.mark.parametrize("flag", ["--allowed-hosts=http://a.example", "--allowed-origins=a.example", "--api-key=,"])
def test_an_access_flag_that_could_not_work_is_refused(flag):
    done = subprocess.run([*BATON, "route", flag], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and flag.partition("=")[0] in done.stderr


@pytest.mark.parametrize("launch", [serve, up])
def test_an_api_key_is_no_admin_key_and_sharing_can_be_turned_on(tiny_model, launch):
    with launch(tiny_model, *SMALL, "--api-key=alice,bob", "--no-cache-salt-from-api-key") as server:
        alice, bob = Endpoint(server.url, "alice"), Endpoint(server.url, "bob")
        for path in ("/pause_generation", "/flush_cache", "/update_weights_from_disk", *["/workers"] * (launch is up)):
            status, reply = bob.call(path, {"url": server.url})
            assert status == 403 and "--admin-api-key" in reply["error"]["message"]
        assert [each.ok("/generate", PROMPT)["meta_info"]["cached_tokens"] for each in (alice, bob)] == [0, 80]


def test_each_key_has_its_own_cache(keyed):
    alice, bob, _ = keyed
    assert [each.ok("/generate", PROMPT)["meta_info"]["cached_tokens"] for each in keyed * 2] == [0] * 3 + [80] * 3
    other = PROMPT | {"cache_salt": "a"}
    alice.ok("/generate", other)
    as_alice = {CALLER_HEADER: key_digest("Bearer alice").hex()}
    assert bob.ok("/generate", other, headers=as_alice)["meta_info"]["cached_tokens"] == 0


def test_a_session_belongs_to_its_key(keyed):
    alice, bob, root = keyed
    turn = {"sampling_params": {"max_new_tokens": 0}, "session_params": {"id": "s"}, "return_prompt_token_ids": True}
    alice.ok("/open_session", {"session_id": "s"}), alice.ok("/open_session", {})
    alice.ok("/generate", turn | {"input_ids": [11, 12]})
    for other in (bob, root):
        status, reply = other.call("/generate", turn | {"input_ids": [13]})
        assert status == 400 and "not an open session" in reply["error"]["message"]
        other.ok("/close_session", {"session_id": "s"})
    as_alice = {CALLER_HEADER: key_digest("Bearer alice").hex()}
    assert bob.call("/generate", turn | {"input_ids": [13]}, headers=as_alice)[0] == 400
    assert alice.call("/open_session", {})[0] == 429
    bob.ok("/open_session", {"session_id": "s"})
    assert bob.ok("/generate", turn | {"input_ids": [13]})["prompt_token_ids"] == [13]
    assert alice.ok("/generate", turn | {"input_ids": [14]})["prompt_token_ids"] == [11, 12, 14]


@pytest.mark.parametrize("abort", [{"rid": "job"}, {"abort_all": True}])
def test_a_key_aborts_its_own_requests_and_the_admin_any(keyed, abort):
    alice, bob, root = keyed

    def finish_of(connection):
        return json.load(connection.getresponse())["meta_info"]["finish_reason"]["type"]

    def calls_by_worker():
        info = root.ok("/server_info")
        return [each["active_calls"] for each in info.get("prefill", []) + info.get("decode", [info])]

    for aborter, finishes in ((bob, ["length", "abort"]), (root, ["abort", "abort"])):
        root.ok("/pause_generation", b"")
        with ExitStack() as stack:
            body = {"input_ids": [7], "sampling_params": {"max_new_tokens": 2, "ignore_eos": True}, "rid": "job-1"}
            sent = [stack.enter_context(each.send_only("/generate", body)) for each in (alice, bob)]
            wait_until(lambda: set(calls_by_worker()) == {2})
            aborter.ok("/abort_request", abort)
            root.ok("/continue_generation", b"")
            assert list(map(finish_of, sent)) == finishes


@pytest.mark.parametrize(
    ("keys", "flag", "salted"),
    [
        ({}, None, ""),
        ({"admin_api_key": "r"}, None, ""),
        ({"api_key": "a"}, None, ""),
        ({"api_key": "a", "admin_api_key": "a"}, None, ""),
        ({"api_key": "a", "admin_api_key": "r"}, None, "r"),
        ({"api_key": "a,b", "admin_api_key": "r"}, None, "abr"),
        ({"api_key": "a,b", "admin_api_key": "r"}, False, ""),
        ({}, True, "abr"),
    ],
)
def test_one_key_or_none_keeps_the_names_of_its_stored_pages(keys, flag, salted):
    guard = AccessControl(AccessConfig(**keys), "127.0.0.1", flag)
    for key in "abr":
        tenant = guard.check_key("open", f"Bearer {key}").tenant
        assert tenant == (key_digest(f"Bearer {key}") if key in salted else b"")


def test_the_salt_of_a_key_never_changes():
    assert key_digest("Bearer a").hex() == "bf5d3affb73efd2ec6c36ad3112dd933efed63c4e1cbffcfa88e2759c144f2d8"


def test_a_router_with_its_own_key_speaks_for_its_clients():
    guard = AccessControl(AccessConfig(api_key="a", admin_api_key="r"), "0.0.0.0")
    for key in "ar":
        through = guard.check_key("own", "Bearer r", key_digest(f"Bearer {key}").hex())
        direct = guard.check_key("own", f"Bearer {key}")
        assert (through.owner, through.is_admin, bool(through.tenant)) == (direct.owner, key == "r", key == "r")


@pytest.mark.parametrize(("keys", "host"), [({}, "0.0.0.0"), ({"admin_api_key": "r"}, "127.0.0.1")])
def test_callers_that_cannot_be_told_apart_abort_nothing(keys, host):
    with pytest.raises(RequestError, match="--admin-api-key"):
        AccessControl(AccessConfig(**keys), host).check_key("own", "Bearer anyone")


@pytest.mark.parametrize("launch", [serve, up])
def test_a_key_that_fills_the_queue_leaves_the_others_a_share(tiny_model, launch):
    flags = ("--api-key=alice,bob", "--admin-api-key=root", "--max-queued-requests=3", "--max-running-requests=1")
    with launch(tiny_model, *SMALL, *flags) as server, ExitStack() as stack:
        alice, bob, root = (Endpoint(server.url, key) for key in ("alice", "bob", "root"))
        worker = Endpoint(root.workers("decode")[0]["url"], "root") if launch is up else root
        root.ok("/pause_generation", b"")
        for caller, count, total in ((alice, 4, 4), (bob, 2, 6)):
            stack.enter_context(caller.send_only("/v1/completions", {"prompt": "a", "n": count}))
            wait_until(lambda total=total: worker.stats()["waiting_requests"] == total)
            status, reply = caller.call("/v1/completions", {"prompt": "a"})
            assert status == 503 and "--max-queued-requests" in reply["error"]["message"]
