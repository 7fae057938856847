"""Prefixes that come back from host memory and from a folder, on real workers."""

import asyncio
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest

from baton.cluster.keys import KeyedWorkerHandle
from tests.checkpoints import write_tiny_llama
from tests.engine.answers import ask, bits
from tests.engine.hicache.hits import (
    CASE,
    POLICIES,
    STORED_TOKENS,
    TIERS,
    assert_hit,
    cached_tokens,
    check_store,
    crowd_out,
    hit_pages,
    store_and_load,
)
from tests.servers import BATON, PLAIN_FLAGS, Endpoint, serve, together, up, wait_until

pytestmark = pytest.mark.slow


def in_folder(folder):
    return *TIERS, f"--hicache-storage-path={folder}"


def records_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.read_bytes().startswith(b"BATON-KV")]


@pytest.fixture(scope="module")
def reference(tiny_model):
    with serve(tiny_model, *PLAIN_FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def expected(reference):
    return bits([ask(reference, CASE)])


@pytest.fixture(scope="module")
def filled_once(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled") / "kv"
    with serve(tiny_model, *in_folder(folder)) as server:
        server.generate(CASE[0], max_new_tokens=1)
    return folder


@pytest.fixture
def filled(filled_once, tmp_path):
    """A storage folder of the test's own, which holds the pages of CASE's prompt."""
    return shutil.copytree(filled_once, tmp_path / "kv")


@pytest.mark.parametrize("policy", POLICIES)
def test_a_hit_from_host_memory(tiny_model, expected, policy):
    with serve(tiny_model, *TIERS, "--hicache-ratio=4", f"--hicache-write-policy={policy}") as server:
        store_and_load(server, "host", expected)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_hit_from_a_folder(tiny_model, tmp_path, expected, policy):
    check_store(tiny_model, [*in_folder(tmp_path / "kv"), f"--hicache-write-policy={policy}"], expected)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("mistral", "--hicache-write-policy=write_through"),
        ("gemma3", "--pp-size=2 --hicache-write-policy=write_back"),
        ("deepseek_v3", "--tp-size=2"),
        ("qwen3_next", "--tp-size=2 --hicache-write-policy=write_through_selective"),
        ("qwen3_next", "--hicache-write-policy=write_back"),
        ("nemotron_h", "--tp-size=2"),
    ],
)
def test_every_kind_of_state_and_several_ranks(tiny_family, tmp_path, family, flags):
    flags = [*in_folder(tmp_path / "kv"), *flags.split()]
    with serve(tiny_family(family), *flags) as server:
        cold = [ask(server, CASE) for _ in range(3)][:1]
    assert cached_tokens(cold[0]) == 0
    with serve(tiny_family(family), *flags) as server:
        assert_hit(server, "storage", bits(cold))


@pytest.mark.parametrize(("policy", "records"), list(zip(POLICIES, [12, 0, 0], strict=True)))
def test_what_each_policy_writes_of_a_prompt_seen_once(tiny_model, tmp_path, policy, records):
    with serve(tiny_model, *in_folder(tmp_path / "kv"), f"--hicache-write-policy={policy}") as server:
        server.generate(CASE[0], max_new_tokens=1)
        server.wait_until_idle()
        assert len(records_in(tmp_path)) == records
    assert len(records_in(tmp_path)) == (0 if policy == "write_through_selective" else 12)


def test_the_default_policies_hit_on_real_weights(plain, tmp_path):
    flags = ("--enable-hierarchical-cache", f"--hicache-storage-path={tmp_path / 'kv'}")
    with serve(plain.ok("/model_info")["model_path"], *flags) as server:
        cold = ask(server, CASE)
        server.ok("/flush_cache")
        answers = together(lambda _: ask(server, CASE), range(3))
        assert bits([cold, *answers]) == bits([ask(plain, CASE)]) * 4
        assert [cached_tokens(answer) for answer in answers] == [STORED_TOKENS] * 3
        assert hit_pages(server, "storage") == STORED_TOKENS // 16  # once for all three


def test_best_effort_loads_while_the_worker_has_other_work(plain, tmp_path):
    flags = (*in_folder(tmp_path / "kv"), "--hicache-storage-prefetch-policy=best_effort", "--max-total-tokens=4096")
    with serve(plain.ok("/model_info")["model_path"], *flags) as server:
        cold = ask(server, CASE)
        server.ok("/flush_cache")
        other = {"input_ids": [5], "sampling_params": {"max_new_tokens": 3000, "ignore_eos": True}}
        with server.send_only("/generate", other):
            wait_until(lambda: server.stats()["running_requests"])
            assert_hit(server, "storage", bits([cold]))


def test_a_prefix_that_is_evicted_while_its_request_waits_is_loaded(tiny_model, tmp_path, expected):
    with (
        serve(tiny_model, *in_folder(tmp_path / "kv"), "--max-running-requests=1") as server,
        ThreadPoolExecutor(2) as pool,
    ):
        ask(server, CASE)
        server.ok("/pause_generation", {"mode": "in_place"})
        pool.submit(server.generate, [7] * 500, max_new_tokens=1)
        wait_until(lambda: server.stats()["waiting_requests"] == 1 and not server.stats()["tier_copies"])
        waiting = pool.submit(assert_hit, server, "storage", expected)
        wait_until(lambda: server.stats()["waiting_requests"] == 2)
        server.ok("/continue_generation", b"")
        waiting.result()


@pytest.mark.parametrize("ending", ["", "engine.shutdown()"])
def test_an_engine_writes_back_as_its_program_ends(tiny_model, tmp_path, ending):
    options = {"hicache_storage_path": str(tmp_path / "kv"), "hicache_write_policy": "write_back", "dp_size": 2}
    program = f"""import baton
engine = baton.Engine({str(tiny_model)!r}, enable_hierarchical_cache=True, **{options})
engine.generate(input_ids=[{CASE[0]}, [7] * 20], sampling_params={{"max_new_tokens": 2}})
{ending}"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr, len(records_in(tmp_path))) == (0, "", 13)


def test_a_worker_writes_back_before_it_becomes_a_decode_worker(tiny_model, tmp_path):
    with serve(tiny_model, *in_folder(tmp_path / "kv"), "--hicache-write-policy=write_back") as server:
        server.generate(CASE[0], max_new_tokens=1)
        server.ok("/set_role", {"role": "decode"})
    assert len(records_in(tmp_path)) == 12


def test_decode_marks_its_pages_if_prefill_may_mix_numerics(tiny_model, filled):
    flags = ("--hicache-allow-other-numerics", "--disaggregation-decode-enable-offload-kvcache")
    with up(tiny_model, *in_folder(filled), *flags) as server:
        ask(server, CASE)
        assert str(filled) not in str([child.cmdline() for child in psutil.Process(server.process.pid).children()])
    assert sum(b"+mixed" in record.read_bytes()[:256] for record in records_in(filled)) == 2


def test_decode_stores_its_answer_for_the_next_turn(tiny_model, reference, tmp_path):
    for number, flags in enumerate([(), ("--disaggregation-decode-enable-offload-kvcache",)]):
        with up(tiny_model, *in_folder(tmp_path / f"kv{number}"), *flags) as server:
            second = (CASE[0] + ask(server, CASE)["output_ids"] + [7, 8, 9], CASE[1])
            server.worker("decode").wait_until_idle()
            answer = ask(server, second)
        assert cached_tokens(answer) == (224 if flags else STORED_TOKENS)
        assert bits([answer]) == bits([ask(reference, second)])


def test_other_weights_precision_or_layout_match_nothing(tiny_model, filled, tmp_path):
    others = [
        (write_tiny_llama(tmp_path / "other", seed=1), "--served-model-name", tiny_model),
        (tiny_model, "--quantization=int8"),
        (tiny_model, "--kv-cache-dtype=float32"),
        (tiny_model, "--page-size=32"),
    ]
    for model, *flags in others:
        with serve(model, *in_folder(filled), "--hicache-allow-other-numerics", *flags) as server:
            assert cached_tokens(ask(server, CASE)) == 0


def test_tenants_share_nothing(tiny_model, tmp_path):
    flags = (*in_folder(tmp_path / "kv"), "--hicache-ratio=2", "--api-key=ann,bob", "--admin-api-key=ann")
    with up(tiny_model, *flags) as server:
        ann, bob = Endpoint(server.url, "ann"), Endpoint(server.url, "bob")

        def cached(caller, **fields):
            body = {"input_ids": CASE[0], "sampling_params": {"max_new_tokens": 1}, **fields}
            return cached_tokens(caller.ok("/generate", body))

        assert server.call("/v1/models")[0] == 401
        for number, tier in enumerate(["device", "device", "host"]):
            assert cached(ann) == (STORED_TOKENS if number else 0)
            assert cached(ann, cache_salt=str(number)) == 0
            ann.ok("/flush_cache?tier=device"), ann.ok(f"/flush_cache?tier={tier}")
        assert cached(ann) == STORED_TOKENS and cached(bob) == 0

        async def through_a_keyed_router(key):
            """As on Ray, where the router shows workers a key of its own."""
            handle = KeyedWorkerHandle(ann.worker("prefill").url, "prefill", "ann")
            body = json.dumps({"input_ids": CASE[0], "sampling_params": {"max_new_tokens": 1}}).encode()
            async with aiohttp.ClientSession() as http:
                _, reply, _ = await handle.fetch(http, "POST", "/generate", body, {"Authorization": f"Bearer {key}"})
            return cached_tokens(json.loads(reply))

        assert [asyncio.run(through_a_keyed_router(key)) for key in ("x", "y", "x")] == [0, 0, STORED_TOKENS]


def test_a_page_of_other_numerics_is_used_only_under_the_flag(tiny_model, filled):
    code = "from baton.backends.cpu import _native; _native.KERNEL_VERSION += 1; import baton.cli; baton.cli.main()"
    later = {"command": (sys.executable, "-c", code)}
    with serve(tiny_model, *in_folder(filled), "--hicache-allow-other-numerics", **later) as server:
        assert cached_tokens(ask(server, CASE)) == STORED_TOKENS
    assert sum(b"+mixed" in record.read_bytes()[:256] for record in records_in(filled)) == 2
    with serve(tiny_model, *in_folder(filled), **later) as server:
        assert cached_tokens(ask(server, CASE)) == 0
        server.ok("/flush_cache")
        assert cached_tokens(ask(server, CASE)) == STORED_TOKENS  # it has put its own in their place


def test_instruction_sets_share_their_pages(tiny_model, filled, expected):
    with serve(tiny_model, *in_folder(filled), env=os.environ | {"BATON_CPU_ISA": "portable"}) as server:
        assert_hit(server, "storage", expected)


def test_a_bad_page_is_a_miss_and_is_written_again(tiny_model, filled, expected):
    def flip(data):
        return data[:3000] + bytes([data[3000] ^ 1]) + data[3001:]

    records = records_in(filled)
    faults = [flip, lambda data: data[:-1], lambda data: b"", lambda data: records[-1].read_bytes(), None]
    with serve(tiny_model, *in_folder(filled)) as server:
        hits = []
        for record, fault in zip(records, faults, strict=False):
            record.write_bytes(fault(record.read_bytes())) if fault else record.unlink()
            answer = ask(server, CASE)
            assert bits([answer]) == expected
            hits.append(cached_tokens(answer))
            server.ok("/flush_cache")
        assert len(set(hits)) == len(faults) and max(hits) < STORED_TOKENS  # each keeps the pages before its own
        assert cached_tokens(ask(server, CASE)) == STORED_TOKENS


def test_a_disk_that_takes_nothing_fails_no_request(tiny_model, filled, expected):
    with serve(tiny_model, *in_folder(filled)) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        crowd_out(server)
        assert bits([ask(server, CASE)]) == expected
        assert server.ok("/server_info")["tiers"]["storage"]["faults"] > 0


def test_two_workers_keep_one_folder_private_and_under_its_cap(tiny_model, tmp_path, expected):
    flags = (*in_folder(tmp_path / "kv"), "--hicache-storage-size=0.0004")
    with serve(tiny_model, *flags) as one, serve(tiny_model, *flags) as other:
        together(crowd_out, [one, other])
        ask(one, CASE), one.wait_until_idle()
        assert_hit(other, "storage", expected)
    paths = list((tmp_path / "kv").rglob("*"))
    assert 100_000 < sum(path.stat().st_size for path in paths if path.is_file()) <= 400_000
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)


def test_tiers_are_shown_and_cleared(tiny_model, filled):
    with serve(tiny_model, *in_folder(filled), "--hicache-size=0.01") as server:
        for _ in range(2):
            ask(server, CASE)
            server.ok("/flush_cache?tier=device")
        metrics = server.ok("/metrics").replace(f'model_name="{tiny_model}",', "")
        for tier in ("host", "storage"):
            assert f'sglang:hicache_hit_pages_total{{tier="{tier}"}} 12.0' in metrics
            assert f'sglang:hicache_read_bytes_total{{tier="{tier}"}} {12.0 * 4096}' in metrics
        status = subprocess.run([*BATON, "status", "--url", server.url], capture_output=True, text=True).stdout
        assert [line.split()[1:3] for line in status.splitlines()[-2:]] == [["host", "12"], ["storage", "12"]]

        server.ok("/flush_cache?tier=storage")
        assert not records_in(filled) and cached_tokens(ask(server, CASE)) == STORED_TOKENS
        server.ok("/flush_cache?tier=all")
        assert cached_tokens(ask(server, CASE)) == 0
        assert server.call("/flush_cache?tier=tape")[0] == 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hicache-ratio=3", "--hicache-ratio does nothing without --enable-hierarchical-cache"),
        ("--enable-hicache --disable-radix-cache", "pass one"),
        ("--enable-hicache --disaggregation-decode-enable-offload-kvcache", "does nothing without storage"),
        ("--enable-hicache --hicache-size=100000", "a smaller --hicache-size"),
        ("--enable-hicache --hicache-storage-path=/dev/null/kv", "/dev/null/kv"),
    ],
)
def test_flags_that_cannot_work_are_refused(tiny_model, flags, message):
    command = [*BATON, "serve", "--port=0", "--model-path", tiny_model, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    [line] = done.stderr.splitlines()
    assert done.returncode and message in line
