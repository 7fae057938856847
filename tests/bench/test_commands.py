"""`baton bench` counts and reports correctly. No test here depends on how fast anything is."""

import json
import subprocess

import pytest

from baton.bench.measure import percentiles_ms
from tests.servers import BATON, serve


@pytest.fixture(scope="module")
def tiny(tiny_model):
    with serve(tiny_model) as server:
        yield server


def bench(*arguments):
    return subprocess.run([*BATON, "bench", *arguments], capture_output=True, text=True)


def test_json_has_each_workloads_figures_and_percentiles(tiny):
    done = bench("--url", tiny.url, "--rounds", "1", "--workloads", "single,batch,chat,interference", "--json")
    results = json.loads(done.stdout)["results"]
    assert [(result["workload"], result["requests"], *result["figures"]) for result in results] == [
        ("single", 1, "decode_tokens_per_s"),
        ("batch", 16, "output_tokens_per_s"),
        ("chat", 24, "output_tokens_per_s"),
        ("interference", 7, "longest_pause_ms", "long_first_token_s"),
    ]
    assert all(0 < result["first_token_ms"]["p50"] <= result["first_token_ms"]["max"] for result in results)
    assert "100%" in done.stderr


def test_two_servers_get_a_ratio(tiny):
    other_name = tiny.url.replace("127.0.0.1", "localhost")
    table = bench("--url", tiny.url, "--url", other_name, "--workloads", "single").stdout
    assert "first /" in table and "p99" in table


def test_failures_name_the_workload_and_the_cause(tiny):
    done = bench("--url", tiny.url, "--workloads", "long_prompt")
    assert done.returncode == 1 and "long_prompt failed" in done.stderr and "context length" in done.stderr
    assert "there is no workload 'fast'" in bench("--workloads", "fast").stderr


def test_a_trace_is_replayed_and_a_refusal_is_a_miss(tiny, tmp_path):
    trace, report = tmp_path / "<b>.csv", tmp_path / "report.html"
    trace.write_text("time,ContextTokens,GeneratedTokens\n0,40,5\n0.1,9000,5\n0.2,20,7\n")
    done = bench("--url", tiny.url, "--trace", trace, "--slo", "e2e=600s", "--report", report, "--json")
    [result] = json.loads(done.stdout)["results"]
    assert (result["requests"], result["within_slo"], result["misses"]) == (3, 2, {"too long for the server": 1})
    assert result["output_tokens_per_s"] * result["duration_s"] == pytest.approx(12)
    page = report.read_text()
    assert page.count("<svg") == 4 and "&lt;b&gt;.csv" in page and "<script" not in page


def test_prompts_are_replayed_as_text(tiny, tmp_path):
    (trace := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi", "max_tokens": 3}\n' * 2)
    assert "2 (100.0%)" in bench("--url", tiny.url, "--trace", trace, "--slo", "e2e=600s").stdout
    assert "--rounds does nothing with --trace" in bench("--trace", trace, "--rounds", "2").stderr


def test_percentiles_are_values_that_were_seen():
    assert percentiles_ms(range(200, 0, -1)) == {"p50": 100_000, "p90": 180_000, "p99": 198_000, "max": 200_000}
    assert percentiles_ms([]) == {}


def test_a_trace_hits_the_cache_only_where_it_shares_blocks(tiny, tmp_path):
    tiny.ok("/flush_cache", {})
    rows = [(0, 1024, [0, 1]), (200, 1024, [0, 2]), (200, 99_999, [3])]
    records = [{"timestamp": ms, "input_length": size, "output_length": 32, "hash_ids": ids} for ms, size, ids in rows]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    for _ in range(2):
        before = tiny.stats()["cached_pages"]
        done = bench("--url", tiny.url, "--trace", trace, "--scale-lengths", "0.25", "--slo", "e2e=99s", "--json")
        (result,) = json.loads(done.stdout)["results"]
        assert (result["within_slo"], result["misses"]) == (2, {"too long for the server": 1})
        assert result["output_tokens_per_s"] * result["duration_s"] == pytest.approx(16)
        tiny.wait_until_idle()
        # Three blocks of 128 tokens are new in each run, and so is the warm-up's prompt.
        assert tiny.stats()["cached_pages"] - before == (3 * 128 + 16) // 16
