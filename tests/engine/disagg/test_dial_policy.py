"""The cluster key, and which hosts a worker will dial. The guards are tested against a fake network."""

import asyncio
import subprocess

import pytest

from baton.config import RoleConfig
from baton.core.handoff.protocol import Room
from baton.engine.disagg import bootstrap
from baton.engine.disagg.bootstrap import FoundRank
from baton.engine.disagg.bootstrap_info import BootstrapInfo
from baton.engine.disagg.connector import PeerConnector
from baton.engine.disagg.handshake import Handshaker
from baton.engine.disagg.link import Hello
from baton.engine.disagg.peer_settings import PeerSettings
from baton.errors import RequestError, SetupError
from baton.http import cluster_key
from baton.runtime import net
from tests.servers import BATON, Endpoint, Pair

KEY = "a-secret-key"
SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4}}
NAMES = {"prefill.example": ["192.0.2.7"], "mixed.example": ["198.51.100.1", "192.0.2.8"]}


def make_connector(host="127.0.0.1", key=None, allowed=None):
    settings = PeerSettings(host, RoleConfig(disaggregation_allowed_hosts=allowed), cluster_key=key)
    return PeerConnector(Handshaker(Hello({}, "test"), key, None), settings)


def signed(host, port=8998, key=KEY):
    return cluster_key.sign(key, "prefill address", host, port)


@pytest.fixture
def dial(monkeypatch):
    """Gives the status of an attempt to link, and the addresses that it would have dialled."""

    def attempt(target, signature=None, rank=None, **settings):
        dialled = []

        async def resolve(host):
            return NAMES.get(host, [host])

        async def find_rank(ip, port, key, shard):
            dialled.append(ip)
            return rank or FoundRank(ip, 1, False)

        async def connect(ip, port):
            dialled.append(ip)
            raise ConnectionRefusedError

        monkeypatch.setattr(net, "resolve", resolve)
        monkeypatch.setattr(net, "connect", connect)
        monkeypatch.setattr(bootstrap, "find_rank", find_rank)
        connector, info = make_connector(**settings), BootstrapInfo(target, 8998, Room(1), "decode", signature)
        with pytest.raises(RequestError) as failure:
            asyncio.run(connector.dial(connector.destination(info, 0), []))
        return failure.value.status, dialled

    return attempt


@pytest.mark.parametrize(
    ("target", "options", "ip"),
    [
        ("127.0.0.1", {}, "127.0.0.1"),
        ("192.0.2.7", {"key": KEY, "allowed": "10.0.0.0/8, 192.0.2.0/24"}, "192.0.2.7"),
        ("2001:db8::1", {"key": KEY, "allowed": "192.0.2.7,2001:db8::/32"}, "2001:db8::1"),
        ("prefill.example", {"key": KEY, "allowed": "Prefill.example"}, "192.0.2.7"),
        ("mixed.example", {"key": KEY, "allowed": "192.0.2.0/24"}, "192.0.2.8"),
        ("prefill.example", {"key": KEY, "host": "0.0.0.0", "signature": signed("prefill.example")}, "192.0.2.7"),
    ],
)
def test_an_allowed_host_is_dialled_at_the_address_that_was_checked(dial, target, options, ip):
    assert dial(target, **options) == (502, [ip, ip])


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("192.0.2.7", {"key": KEY}),
        ("192.0.2.7", {"allowed": "192.0.2.7"}),
        ("127.0.0.1", {"key": KEY, "host": "0.0.0.0"}),
        ("prefill.example", {"key": KEY, "allowed": "198.51.100.0/24,other.example"}),
        ("192.0.2.7", {"key": KEY, "signature": signed("192.0.2.8")}),
        ("192.0.2.7", {"key": KEY, "signature": signed("192.0.2.7", port=22)}),
        ("192.0.2.7", {"key": KEY, "signature": signed("192.0.2.7", key="other")}),
    ],
)
def test_any_other_host_is_never_dialled(dial, target, options):
    assert dial(target, **options) == (403, [])


def test_the_address_from_the_bootstrap_service_is_checked_too(dial):
    assert dial("127.0.0.1", rank=FoundRank("192.0.2.9", 1, False), key=KEY) == (403, ["127.0.0.1"])
    assert dial("127.0.0.1", rank=FoundRank("192.0.2.9", 1, True), key=KEY) == (502, ["127.0.0.1", "192.0.2.9"])


def test_addresses_are_checked_in_their_plainest_form():
    assert asyncio.run(net.resolve("::ffff:192.0.2.7")) == ["192.0.2.7"]


def test_a_bad_range_is_refused():
    with pytest.raises(SetupError, match="--disaggregation-allowed-hosts has '10/99'"):
        make_connector(allowed="10/99")


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_role_off_loopback_needs_the_key(role):
    with pytest.raises(SetupError, match="--cluster-key"):
        PeerSettings("192.0.2.1").check(role)


def test_the_key_is_asked_for_before_the_model_is_read():
    command = [*BATON, "serve", "--model-path=unread", "--port=0", "--host=0.0.0.0", "--disaggregation-mode=decode"]
    [line] = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert "--cluster-key" in line


def test_workers_with_one_key_pair_and_the_service_is_closed_to_others(tiny_model):
    with Pair(tiny_model, ["--cluster-key", KEY], ["--cluster-key", KEY]) as pair:
        service = Endpoint(f"http://127.0.0.1:{pair.bootstrap_port}")
        assert service.ok("/health") == "OK"
        assert service.call("/route", {"rank_ip": "127.0.0.1", "rank_port": 1}, method="PUT")[0] == 401
        path = "/route?engine_rank=0&target_dp_group=0&target_pp_rank=0"
        with service.open(path) as reply:
            assert reply.status == 401
            challenge = reply.headers["Baton-Challenge"]
        signature = cluster_key.sign(KEY, "bootstrap", challenge, "GET", path, b"")
        proof = {"Baton-Challenge": challenge, "Baton-Signature": signature}
        assert [service.call(path, headers=proof)[0] for _ in range(2)] == [200, 401]
        _, (_, answer) = pair.call_both("/generate", SHORT)
        assert answer["meta_info"]["transferred_tokens"] == 3


@pytest.mark.parametrize("keys", [(KEY, KEY + "-too"), (KEY, None), (None, KEY)])
def test_workers_with_unlike_keys_are_refused(tiny_model, keys):
    with Pair(tiny_model, *(["--cluster-key", key] if key else [] for key in keys)) as pair:
        status, reply = pair.decode.call("/generate", SHORT | pair.fields())
        assert status == 502 and "--cluster-key" in reply["error"]["message"]
        assert KEY not in str(reply) + pair.prefill.log + pair.decode.log
