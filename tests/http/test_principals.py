"""Control-plane keys and JWTs, without a model. test_router_keys.py has them in front of a worker."""

import asyncio
import time

import pytest

from baton.cli import make_parser
from baton.cli.flags import read_router_settings
from baton.config import AccessConfig, ControlPlaneConfig
from baton.errors import RequestError, SetupError
from baton.http.access import CALLER_HEADER, AccessControl
from baton.http.principals import Principal, Principals
from tests.http.issuers import AUDIENCE, LocalIssuer

pytestmark = pytest.mark.fast

PARSER = make_parser(["route"])


@pytest.fixture
def issuer():
    with LocalIssuer() as issuer:
        yield issuer


@pytest.fixture
def finder(issuer):
    """Makes a function from tokens that arrive together to their principals or errors."""
    with asyncio.Runner() as runner:

        def finder(**options):
            principals = Principals(ControlPlaneConfig(jwt_issuer=issuer.url, jwt_audience=AUDIENCE, **options))

            async def find(tokens):
                return await asyncio.gather(
                    *(principals.find(each.encode()) for each in tokens), return_exceptions=True
                )

            return lambda *tokens: runner.run(find(tokens))

        yield finder


def test_a_token_is_refused_with_its_fault(issuer, finder):
    issuer.add_key("unpublished")
    issuer.keys |= {"shared": ("HS256", b"s" * 32), "none": ("none", None)}
    issuer.published.append("shared")
    faults = {
        issuer.token(exp=time.time() - 60): "expired",
        issuer.token(nbf=time.time() + 600): "not yet valid",
        issuer.token(iss="https://other.example"): "issuer",
        issuer.token(aud="other"): "Audience",
        **{issuer.token(**{claim: None}): claim for claim in ("exp", "iss", "aud", "sub")},
        issuer.token("unpublished"): "no key",
        issuer.token("unpublished", kid="ec"): "Signature",
        issuer.token("ec", kid="rsa"): "alg",
        issuer.token("shared"): "algorithm",
        issuer.token("none", kid="ec"): "algorithm",
        "ey.a.b": "Invalid",
    }
    for error, word in zip(finder()(*faults), faults.values(), strict=True):
        assert error.status == 401 and word in error.message
    assert issuer.fetches == 1


@pytest.mark.parametrize(
    ("options", "admins", "users"),
    [
        ({}, [{"roles": ["user", "admin"]}, {"groups": "admin"}], [{}, {"roles": ["a"], "groups": ["admin"]}]),
        ({"jwt_role_mapping": ("cn=Ops=admin",)}, [{"roles": ["cn=Ops"]}], [{"roles": ["admin", {}]}]),
        ({"jwt_role_claim": "teams"}, [{"teams": ["admin"]}], [{"roles": ["admin"]}]),
    ],
)
def test_a_tokens_role_comes_from_its_claims(issuer, finder, options, admins, users):
    found = finder(**options)(*(issuer.token("rsa", **claims) for claims in admins + users))
    assert found == [Principal("jwt:ann", True)] * len(admins) + [Principal("jwt:ann", False)] * len(users)


def test_keys_follow_the_issuer_through_an_outage_and_a_rotation(issuer, finder, monkeypatch):
    find, issuer.status = finder(jwt_jwks_uri=issuer.jwks_uri), 500
    assert [find(issuer.token())[0].status for _ in range(2)] == [503, 503] and issuer.fetches == 1
    monkeypatch.setattr("baton.http.issuer.MIN_FETCH_INTERVAL_S", 0)
    issuer.status = 200
    assert [find(issuer.token())[0].id for _ in range(2)] == ["jwt:ann"] * 2 and issuer.fetches == 2
    issuer.add_key("new")
    issuer.published = ["new"]
    assert find(issuer.token("new"))[0].id and find(issuer.token())[0].status == 401
    issuer.status = 500
    assert find(issuer.token())[0].status == 401 and find(issuer.token("new"))[0].id
    monkeypatch.setattr("baton.http.issuer.MAX_KEY_AGE_S", 0)
    assert find(issuer.token("new"))[0].status == 503


@pytest.mark.parametrize("flag", [None, True, False])
@pytest.mark.parametrize(
    "keys", [{}, {"admin_api_key": "r"}, *({"api_key": key, "admin_api_key": "r"} for key in "ar")]
)
def test_a_worker_keeps_principals_apart_whatever_its_keys(keys, flag):
    router, worker = (
        AccessControl(AccessConfig(**keys), "127.0.0.1"),
        AccessControl(AccessConfig(**keys), "127.0.0.1", flag),
    )
    tenants = set()
    for principal in (Principal("key:a", False), Principal("key:b", True)):
        headers, status = router.worker_headers(principal), router.check_role("own", principal).key_status
        seen = worker.check_key("own", headers.get("Authorization", ""), headers[CALLER_HEADER], status)
        assert (seen.owner, seen.is_admin) == (principal.owner, principal.is_admin)
        tenants.add(seen.tenant)
    assert len(tenants - {b""}) == (0 if flag is False else 2)


def test_without_an_api_key_only_the_admin_routes_are_guarded():
    guard = AccessControl(AccessConfig(), "127.0.0.1", None, ControlPlaneConfig(control_plane_api_keys=("a::admin:k",)))
    assert not guard.check_key("inference", "").is_admin
    with pytest.raises(RequestError, match="the role admin"):
        guard.check_key("admin", "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--control-plane-api-keys a:A:user:k b:B:root:hunter2", "entry 2 of"),
        ("--control-plane-api-keys a:A:user:k,b:B:root:hunter2", "entry 2 of"),
        ("--mcp-config-path /absent.yaml", "cannot read '/absent.yaml'"),
        ("--control-plane-api-keys a:A:admin:", "entry 1 of"),
        ("--control-plane-api-keys a:A:user:hunter2 b:B:admin:hunter2", "twice"),
        ("--control-plane-api-keys a:A:admin:hunter2 --api-key hunter2", "is also --api-key"),
        ("--jwt-issuer https://a.example", "give both"),
        ("--jwt-issuer= --jwt-audience=", "--jwt-issuer is not valid"),
        ("--jwt-role-claim groups", "give both"),
        ("--jwt-issuer http://a.example --jwt-audience a", "give an https:// URL"),
        ("--jwt-role-mapping Ops=root", "write NAME=admin"),
    ],
)
def test_a_wrong_flag_is_named_without_its_secret(flags, message):
    with pytest.raises(SetupError, match=message) as raised:
        read_router_settings(PARSER.parse_args(["route", *flags.split()]))
    assert "hunter2" not in str(raised.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("baton.cli.flags.find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"\[jwt\]"):
        read_router_settings(PARSER.parse_args(["route", "--jwt-issuer=https://a.example", "--jwt-audience=a"]))
