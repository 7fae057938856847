"""Real workers over each transport, and how they find, choose and lose one another."""

import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from baton.config import TransferConfig
from baton.errors import SetupError
from baton.transport import selection
from baton.transport.selection import check_backend
from tests.servers import REAL_MODEL, Pair, free_port, serve, up, wait_until
from tests.system.loopback import transports_under_test

pytestmark = pytest.mark.slow

BACKEND = "--disaggregation-transfer-backend"
SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "temperature": 0}}


def hand_over(pair, body=SHORT):
    (_, first), (status, reply) = pair.call_both("/generate", body)
    assert status == 200, (first, reply)
    assert reply["meta_info"]["transferred_tokens"] > 0
    return reply


def transports_of(worker):
    return worker.ok("/server_info")["transports"]


@contextmanager
def forwarding(to_port):
    """A port that is mapped to another, as by NAT. Gives its number, and the connections through it."""
    connections = []

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", to_port))
                connections.extend(ends)
                for direction in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=direction, daemon=True).start()

    with socket.create_server(("127.0.0.2", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1], connections
        listener.shutdown(socket.SHUT_RDWR)
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("backend", transports_under_test())
class TestEveryTransport:
    def test_a_split_answer_equals_the_plain_workers(self, plain, backend):
        params = {"max_new_tokens": 8, "temperature": 0.8, "sampling_seed": 1}
        body = {"input_ids": list(range(100, 250)), "sampling_params": params, "return_logprob": True}
        flags = [BACKEND, backend, "--chunked-prefill-size=64", "--max-total-tokens=1024"]
        with Pair(REAL_MODEL, flags, flags) as pair:
            reply, expected = hand_over(pair, body), plain.ok("/generate", body)
            assert reply["meta_info"]["transferred_tokens"] == 150
            assert reply["meta_info"]["output_token_logprobs"] == expected["meta_info"]["output_token_logprobs"]
            assert transports_of(pair.prefill) == transports_of(pair.decode) == [backend]
            wait_until(lambda: pair.prefill.is_idle() and pair.decode.is_idle())

    @pytest.mark.parametrize("family", ["mistral", "gemma3", "deepseek_v3", "qwen3_next"])
    def test_every_kind_of_state_crosses(self, tiny_family, family, backend):
        body = SHORT | {"input_ids": list(range(100, 250)), "return_logprob": True}
        flags = [BACKEND, backend, "--chunked-prefill-size=64", "--max-total-tokens=1024", "--disable-radix-cache"]
        with Pair(tiny_family(family), flags, flags) as pair:
            split, whole = hand_over(pair, body), pair.prefill.ok("/generate", body)
            assert split["meta_info"]["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"]

    def test_unlike_layouts_hand_over(self, tiny_family, backend):
        body = SHORT | {"input_ids": list(range(100, 250)), "return_logprob": True}
        flags = [BACKEND, backend, "--max-total-tokens=1024", "--disable-radix-cache", "--tp-size=2"]
        with Pair(tiny_family("qwen3_next"), [*flags, "--pp-size=2"], flags) as pair:
            split, whole = hand_over(pair, body), pair.decode.ok("/generate", body)
            assert split["meta_info"]["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"]
            assert transports_of(pair.decode) == [backend]

    def test_a_prefill_worker_that_restarts_at_its_address_rejoins(self, tiny_model, backend):
        with Pair(tiny_model, [BACKEND, backend], [BACKEND, backend]) as pair:
            hand_over(pair)
            pair.prefill.process.kill()
            wait_until(lambda: not transports_of(pair.decode))
            role = ("--disaggregation-mode=prefill", "--disaggregation-bootstrap-port", pair.bootstrap_port)
            pair.prefill = serve(tiny_model, BACKEND, backend, *role).ready()
            hand_over(pair)
            wait_until(pair.decode.is_idle)

    def test_ipv6(self, tiny_model, backend):
        flags = [BACKEND, backend, "--host=::1"]
        pair = Pair(tiny_model, flags, flags)
        for worker in (pair.prefill, pair.decode):
            worker.url = f"http://[::1]:{worker.port}"
        with pair:
            hand_over(pair, SHORT | {"bootstrap_host": "::1"})


def test_auto_shares_memory_says_so_once_and_leaves_no_file(tiny_model):
    files = set(Path("/dev/shm").iterdir())
    with Pair(tiny_model) as pair:
        hand_over(pair), hand_over(pair)
        assert pair.decode.log.count("comes over shm") == 1
        pair.prefill.process.kill()
        maps = Path(f"/proc/{pair.decode.process.pid}/maps")
        wait_until(lambda: "baton-kv" not in maps.read_text())
    assert set(Path("/dev/shm").iterdir()) <= files


def test_up_names_the_transport_after_its_ready_line(tiny_model):
    with up(tiny_model) as server:
        server.ok("/generate", SHORT)
        first_line, _, rest = server.log.partition("\n")
        assert "is ready at" in first_line and rest.count("comes over shm") == 1


def test_auto_follows_the_other_workers_choice(tiny_model):
    with Pair(tiny_model, decode_flags=[BACKEND, "tcp"]) as pair:
        hand_over(pair)
        assert transports_of(pair.prefill) == ["tcp"]


def test_two_different_choices_are_refused(tiny_model):
    with Pair(tiny_model, [BACKEND, "shm"], [BACKEND, "tcp"]) as pair:
        status, reply = pair.decode.call("/generate", SHORT | pair.fields())
        assert status == 502 and "is shm on prefill and tcp on decode" in reply["error"]["message"]


def test_a_device_has_no_effect_without_a_library(caplog):
    check_backend("auto", "mlx5_0")
    [line] = caplog.messages
    assert "mooncake or nixl" in line


@pytest.mark.parametrize("library", ["mooncake", "nixl"])
def test_a_missing_extra_names_its_install_command(monkeypatch, library):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=rf'pip install "\.\[{library}\]"'):
        selection.check_backend(library, None)


@pytest.mark.parametrize("broken", [0, 2], ids=["control link", "data link"])
def test_an_advertised_address_is_dialled_and_again_when_a_link_breaks(tiny_model, broken):
    transfer_port = free_port()
    with forwarding(transfer_port) as (mapped_port, connections):
        flags = [
            f"--disaggregation-transfer-port={transfer_port}",
            "--disaggregation-advertise-host=127.0.0.2",
            f"--disaggregation-advertise-port={mapped_port}",
        ]
        with Pair(tiny_model, [BACKEND, "tcp", *flags]) as pair:
            hand_over(pair)
            connections[broken].shutdown(socket.SHUT_RDWR)
            wait_until(lambda: not transports_of(pair.decode))
            hand_over(pair)
            assert len(connections) == 8  # both ends of both links, twice


def test_a_frozen_peer_is_noticed_and_taken_back(tiny_model):
    with Pair(tiny_model, patient=False) as pair:
        hand_over(pair)
        pair.prefill.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not transports_of(pair.decode), timeout_s=5)
        psutil.Process(pair.prefill.process.pid).resume()
        hand_over(pair)


def test_a_worker_in_a_long_step_is_not_taken_for_dead():
    """Each prompt is one step on one thread, so that thread's CPU time is a lower bound on the step's length."""

    def cpu_seconds():
        threads = psutil.Process(pair.prefill.process.pid).threads()
        return Counter({thread.id: thread.user_time + thread.system_time for thread in threads})

    # A link counts missed heartbeats once a second, so it may close a second after the timeout.
    enough_s, step_s, tokens = TransferConfig().heartbeat_timeout + 1, 0, 1500
    with Pair(REAL_MODEL, ["--threads=1", "--chunked-prefill-size=-1", "--disable-radix-cache"], patient=False) as pair:
        hand_over(pair)
        while step_s <= enough_s:
            assert tokens < 8192, f"the longest step took only {step_s} s, which proves nothing"
            before = cpu_seconds()
            hand_over(pair, SHORT | {"input_ids": [tokens] * tokens})
            step_s, tokens = max((cpu_seconds() - before).values()), tokens * 3 // 2
        assert pair.decode.log.count("comes over shm") == 1  # the link was never made again


def test_a_peer_that_never_answers_holds_up_nothing_else(tiny_model):
    with Pair(tiny_model) as pair, socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(1) as pool:
        fields = pair.fields() | {"bootstrap_port": mute.getsockname()[1]}
        stuck = pool.submit(pair.decode.call, "/generate", SHORT | fields)
        mute.settimeout(10)
        with mute.accept()[0]:
            hand_over(pair)
            assert not stuck.done()
            status, reply = stuck.result()
        assert status == 502 and "no answer in time" in reply["error"]["message"]
