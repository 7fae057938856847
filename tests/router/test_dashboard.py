"""The dashboard's data. tests/system/test_dashboard.py has the page in a browser."""

import json
import re
import threading

import pytest

from baton.core.slo import Slo
from baton.http import frames
from baton.router.dashboard.stages import find_bottleneck, stages_of
from baton.router.proxy.history import KEPT_RECORDS, KEPT_SECONDS, Durations, History, RequestRecord, WorkerShare
from tests.servers import REAL_MODEL, together, up, wait_until

DATA = "/dashboard/data"


def row_of(server, send):
    """The row of the request that `send` makes, once both workers have reported on it."""
    before = max((row["number"] for row in server.ok(DATA)["requests"]), default=0)
    send()

    def settled():
        rows = [row for row in server.ok(DATA)["requests"] if row["number"] > before]
        return rows and (rows[0]["stages_s"] or rows[0]["status"] != 200) and rows[0]

    return wait_until(settled)


@pytest.mark.parametrize("new_tokens", [1, 4])
def test_a_split_request_has_its_four_stages(split, new_tokens):
    row = row_of(split, lambda: split.generate([7, 8, 9] * 7, max_new_tokens=new_tokens, ignore_eos=True))
    assert (row["path"], row["status"], row["is_split"]) == ("/generate", 200, True)
    assert (row["prompt_tokens"], row["output_tokens"]) == (21, new_tokens)
    assert list(row["stages_s"]) == ["queue", "prefill", "transfer", "decode"]
    assert all(seconds > 0 for seconds in row["stages_s"].values())
    wait_until(lambda: split.ok(DATA)["lately"]["tokens_per_s"] and split.ok(DATA)["lately"]["first_token_p50_s"])


def test_an_embedding_has_no_transfer_and_no_tokens(split):
    row = row_of(split, lambda: split.ok("/v1/embeddings", {"input": "Hello"}))
    assert (row["is_split"], row["stages_s"]["transfer"], row["first_token_s"]) == (False, 0, None)


def test_each_worker_shows_its_own_cache_hits(split):
    prompt = list(range(4000, 4070))
    for _ in range(2):
        row_of(split, lambda: split.generate(prompt, max_new_tokens=1))
    workers = split.ok(DATA)["workers"]
    assert sorted(worker["role"] for worker in workers) == ["decode", "prefill"]
    for worker in workers:
        assert worker["problem"] is None and worker["state"]["total_pages"] > 0
        assert 0 < worker["cached_tokens"] < worker["prompt_tokens"]


def test_nothing_that_a_client_wrote_is_shown(split):
    body = {"text": "walrus prompt", "rid": "walrus-rid", "sampling_params": {"max_new_tokens": 2}}
    row_of(split, lambda: split.ok("/generate?walrus", body, headers={"X-Request-ID": "walrus-id"}))
    refused = row_of(split, lambda: split.call("/generate", body | {"lora_path": "walrus"}))
    assert 400 <= refused["status"] < 500 and refused["stages_s"] is None
    assert "walrus" not in json.dumps(split.ok(DATA))


def test_the_page_and_its_files_are_served_as_the_document_says(split):
    paths, found = split.ok("/openapi.json")["paths"], ["/"]
    for path in found:
        with split.open(path) as reply:
            assert reply.status == 200 and "default-src 'none'" in reply.headers["Content-Security-Policy"]
            assert list(paths[path]["get"]["responses"]["200"]["content"]) == [reply.headers.get_content_type()]
            names = re.findall(r'"(?:dashboard|\.)/(\w+\.\w+)"', reply.read().decode())
        found += {f"/dashboard/{name}" for name in names} - set(found)
    assert set(found) == {"/", *(path for path in paths if path.startswith("/dashboard/"))} - {DATA}
    assert split.call("/dashboard/routes.py")[0] == 404


def test_a_split_request_has_no_stages_until_both_workers_have_reported():
    assert (
        stages_of(RequestRecord(decode_share=share("decode", 1, 2, 3, 4), prefill_share=WorkerShare("p", "prefill")))
        is None
    )


def share(role, *seconds, is_full=True):
    """Unless it is full, a worker's queue is behind other prompts."""
    full_s = seconds[0] * (is_full and role != "prefill")
    return WorkerShare(role, role, frames.WorkerReport(frames.StageDurations(*seconds), 1, 0, 0, full_s))


@pytest.mark.parametrize(
    ("prefill_share", "decode_share", "stage", "words"),
    [
        (share("prefill", 0.01, 1, 0.01, 0), share("decode", 0.01, 1, 0, 9), None, "90% of their time in decode"),
        (share("prefill", 6, 1, 0, 0), share("decode", 0, 7, 0, 3), "prefill", "60% of their time in that queue"),
        (share("prefill", 6, 1, 0, 0), share("decode", 5, 2, 0, 3), "decode", "50% of their time in that queue"),
        (share("prefill", 0, 1, 4, 0), share("decode", 0, 5, 0, 5), "transfer", "40% of their time waiting"),
        (None, share("unified", 5, 1, 0, 4), "unified", "50% of their time in that queue"),
        (None, share("decode", 5, 1, 0, 4, is_full=False), "prefill", "50% of their time in that queue"),
        (None, share("unified", 0.003, 0.001, 0, 0), None, "No stage"),
        (None, WorkerShare("silent", "unified"), None, "No request"),
    ],
)
def test_the_bottleneck_is_the_stage_that_requests_wait_for(prefill_share, decode_share, stage, words):
    bottleneck = find_bottleneck([RequestRecord(decode_share=decode_share, prefill_share=prefill_share)], {}, 0)
    assert bottleneck.stage == stage and words in bottleneck.sentence


@pytest.mark.parametrize(("prefill_urls", "stage"), [(("", ""), None), (("p", "q"), None), (("p", "p"), "prefill")])
def test_long_prompts_are_a_queue_only_on_one_worker(prefill_urls, stage):
    records = [RequestRecord(generator_url=url, prefill_url=each) for url, each in zip("ab", prefill_urls, strict=True)]
    assert find_bottleneck(records, {}, 5).stage == stage


@pytest.mark.parametrize(
    ("has_token", "end_s", "status", "verdict"),
    [(False, 0.5, 200, True), (False, 1.5, 200, False), (True, 0.55, 499, None), (True, 0.9, 499, False)],
)
def test_an_embedding_and_a_client_that_leaves_in_a_stall_are_judged(has_token, end_s, status, verdict):
    history, record = History(Slo(ttft_s=1, itl_s=0.1)), RequestRecord(status=status)
    history.note_part(record, frames.Part(0, 5 if has_token else None, b"", 0, 0), 0.5)
    history.note_end(record, end_s)
    assert record.meets_slo is verdict


def test_percentiles_are_within_a_twentieth():
    durations = Durations()
    assert durations.percentile(0.5) is None
    for milliseconds in range(1000):
        durations.add(milliseconds / 1000)
    assert [durations.percentile(share) for share in (0.5, 0.99)] == pytest.approx([0.5, 0.99], rel=0.05)


def test_history_is_bounded_and_gaps_are_within_a_choice():
    history = History()
    for second in range(2 * KEPT_RECORDS):
        record = RequestRecord("/generate", second)
        for choice, after_s in [(0, 0.25), (1, 0.26), (0, 0.75), (1, 0.76)]:
            history.note_part(record, frames.Part(choice, 5, b"", 0, 0), second + after_s)
        history.note_end(record, second + 0.8)
    assert (len(history.records), len(history.seconds)) == (KEPT_RECORDS, KEPT_SECONDS + 1)
    latest = history.seconds[-1]
    assert (latest.output_tokens, latest.first_tokens.percentile(1), latest.gaps.percentile(0.01)) == (4, 0.25, 0.5)


@pytest.mark.parametrize(
    ("times_s", "status", "verdict"),
    [
        ([0.5, 0.55], 200, True),
        ([1.5, 1.55], 200, False),
        ([0.5, 0.7], 200, False),
        ([0.5, *(0.7 + 0.01 * each for each in range(100))], 200, True),  # one long gap in a hundred
        ([0.5], 502, False),
        ([0.5], 499, None),
        ([], 400, None),
    ],
)
def test_a_request_is_judged_by_the_slo_as_the_benchmark_does(times_s, status, verdict):
    history, record = History(Slo(ttft_s=1, itl_s=0.1)), RequestRecord(status=status)
    for time_s in times_s:
        history.note_part(record, frames.Part(0, 5, b"", 0, 0), time_s)
    history.note_end(record, max(times_s, default=0))
    assert record.meets_slo is verdict


def test_samples_of_one_prompt_are_no_queue_and_abandoned_prompts_are_one():
    with up(REAL_MODEL, "--max-total-tokens=16384", "--threads=1") as router:
        body = {"prompt": [7, 8, 9] * 100, "n": 2, "max_tokens": 2}
        replies = []
        row = row_of(router, lambda: replies.append(router.ok("/v1/completions", body)))
        assert row["prompt_tokens"] == replies[0]["usage"]["prompt_tokens"] == 300
        assert router.ok(DATA)["bottleneck"]["stage"] is None

        def ask(number):
            router.call("/generate", {"input_ids": [100 + number] * 1500, "rid": f"long{number}"})

        asking = threading.Thread(target=together, args=(ask, range(8)))
        asking.start()
        try:
            wait_until(lambda: router.ok(DATA)["bottleneck"]["stage"] == "prefill", 30)
            # The page shows these as awaiting KV, and not as running.
            wait_until(lambda: any(each["state"]["reserved_receives"] >= 5 for each in router.ok(DATA)["workers"]), 30)
        finally:
            while asking.is_alive():
                router.ok("/abort_request", {"rid": "long"})
                asking.join(0.5)
        assert router.ok(DATA)["bottleneck"]["stage"] == "prefill"


def test_a_worker_that_is_full_is_named(tiny_model):
    with up(tiny_model, "--max-running-requests=1", "--speculative-algorithm=NONE") as router:
        together(lambda number: router.generate([5 + number], max_new_tokens=500, ignore_eos=True), range(6))
        wait_until(lambda: router.ok(DATA)["bottleneck"]["stage"] == "decode")
