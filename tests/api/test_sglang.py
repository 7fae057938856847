"""SGLang's native routes."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModel

from tests.servers import REAL_MODEL, wait_until

GREEDY = {"temperature": 0, "max_new_tokens": 6}
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}
IDS = list(range(3000, 3040))


@pytest.fixture(scope="module")
def reference():
    return AutoModel.from_pretrained(REAL_MODEL, dtype=torch.float32).requires_grad_(False)


@pytest.fixture
def workers(server, split):
    return [split.worker("prefill"), split.worker("decode")] if server is split else [server]


def test_hidden_states_and_embeddings_match_transformers(server, reference):
    reply = server.ok("/generate", {"input_ids": IDS, "sampling_params": GREEDY, "return_hidden_states": True})
    of_prompt, *of_output = reply["meta_info"]["hidden_states"]
    expected = reference(torch.tensor([IDS + reply["output_ids"][:-1]])).last_hidden_state[0].numpy()
    np.testing.assert_allclose([*of_prompt, *of_output], expected, atol=0.05)
    for pooling, pooled in (("last", expected[len(IDS) - 1]), ("mean", expected[: len(IDS)].mean(axis=0))):
        found = server.ok("/encode", {"input_ids": IDS, "pooling": pooling})["embedding"]
        np.testing.assert_allclose(found, pooled / np.linalg.norm(pooled), atol=1e-3)


def test_the_embeddings_of_tokens_give_the_tokens_answer(server, reference):
    def answer(**prompt):
        reply = server.ok("/generate", {**prompt, "sampling_params": GREEDY, "return_logprob": True})
        return reply["meta_info"]["output_token_logprobs"]

    for ids in (IDS, IDS[::-1]):  # the second must not find the first in the cache
        assert answer(input_embeds=reference.embed_tokens.weight[ids].tolist()) == answer(input_ids=ids)


def test_logprob_options(server):
    def meta(**options):
        body = {"input_ids": IDS, "return_logprob": True, "sampling_params": GREEDY | options.pop("params", {})}
        return server.ok("/generate", body | options)["meta_info"]

    whole, state = meta(logprob_start_len=0, top_logprobs_num=2), meta(logprob_start_len=30)
    assert meta()["input_token_logprobs"] == []
    assert state["input_token_logprobs"] == [[None, IDS[30], None], *whole["input_token_logprobs"][31:]]
    assert [top[0] for top in whole["output_top_logprobs"]] == whole["output_token_logprobs"]
    first = whole["output_token_logprobs"][0]
    assert meta(token_ids_logprob=[first[1]], params={"max_new_tokens": 0})["output_token_ids_logprobs"] == [[first]]


def test_a_salt_keeps_caches_apart(server):
    def cached(salt):
        body = {"input_ids": [45000] * 40, "cache_salt": salt, "sampling_params": GREEDY}
        return server.ok("/generate", body)["meta_info"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "b", "a")] == [0, 0, 32]


def test_tokenize_and_back(server):
    texts = ["Héllo 😀", "<|im_start|>two"]
    tokens = server.ok("/tokenize", {"prompt": texts})["tokens"]
    assert server.ok("/tokenize", {"prompt": texts[0]}) == {
        "tokens": tokens[0],
        "count": len(tokens[0]),
        "max_model_len": 8192,
    }
    assert server.ok("/detokenize", {"tokens": tokens, "skip_special_tokens": False})["text"] == texts
    assert server.ok("/detokenize", {"tokens": tokens[1]})["text"] == "two"


def test_sessions(server):
    session = server.ok("/open_session", {"capacity_of_str_len": 1000})
    assert server.call("/open_session", {"session_id": session})[0] == 400

    def turn(ids, **params):
        body = {"input_ids": ids, "session_params": {"id": session, **params}, "return_prompt_token_ids": True}
        reply = list(server.events("/generate", body | {"sampling_params": GREEDY}))[-1]
        assert reply["output_ids"] == server.generate(reply["prompt_token_ids"], **GREEDY)["output_ids"]
        return reply["meta_info"]["id"], reply["prompt_token_ids"], reply["output_ids"]

    first, _, output = turn([10, 11])
    second, prompt, _ = turn([12])
    assert prompt == [10, 11, *output, 12]
    assert turn([13], rid=first, drop_previous_output=True)[1] == [10, 11, 13]
    assert turn([14], rid=second, offset=1)[1] == [10, 14]
    assert turn([15], rid=first, replace=True)[1] == [10, 11, *output, 15]
    status, reply = server.call("/generate", {"input_ids": [1], "session_params": {"id": session, "rid": second}})
    assert (status, reply["error"]["param"]) == (400, "session_params.rid")
    assert turn([16], replace=True)[1] == [16]
    server.ok("/close_session", {"session_id": session})
    assert server.call("/generate", {"input_ids": [1], "session_params": {"id": session}})[0] == 400


def test_abort_by_prefix_leaves_others_running(server, workers):
    streams = [
        server.events("/generate", {"text": "Go", "rid": rid, "sampling_params": ENDLESS}) for rid in ("job-1", "other")
    ]
    for stream in streams:
        next(stream)
    server.ok("/abort_request", {"rid": "job"})
    assert list(streams[0])[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert workers[-1].stats()["running_requests"] == 1
    assert server.call("/flush_cache", b"")[0] == 400
    server.ok("/abort_request", {"abort_all": True})
    last = list(streams[1])[-1]
    assert len(last["output_ids"]) == last["meta_info"]["completion_tokens"] < 4000


def test_flush_cache(server, workers):
    server.generate(IDS, **GREEDY)
    assert "flushed" in server.ok("/flush_cache", b"")
    assert [worker.stats()["cached_pages"] for worker in workers] == [0] * len(workers)


def test_the_step_that_ran_past_an_answers_end_shows_nowhere(server, workers):
    server.ok("/flush_cache?timeout=5")
    stop = server.generate(IDS[:31], **GREEDY)["output_ids"][0]
    server.ok("/flush_cache?timeout=5")
    reply = server.generate(IDS[:31], **GREEDY, stop_token_ids=[stop])
    assert (reply["output_ids"], len(reply["meta_info"]["output_token_logprobs"])) == ([stop], 1)
    wait_until(workers[-1].is_idle)
    assert workers[-1].stats()["cached_pages"] == 1


@pytest.mark.parametrize("mode", ["in_place", "retract", "abort"])
def test_pause_and_continue(server, workers, mode):
    params = {"max_new_tokens": 100, "ignore_eos": True, "sampling_seed": 1}
    stream = server.events("/generate", {"text": "Go", "sampling_params": params})
    next(stream)
    assert server.ok("/pause_generation", {"mode": mode})["status"] == "ok"
    with ThreadPoolExecutor(1) as pool:
        try:
            computed = workers[-1].stats()["computed_tokens"]
            queued = pool.submit(server.generate, "Go", **params)
            wait_until(lambda: workers[-1].stats()["waiting_requests"] == 1 + (mode == "retract"))
            assert workers[-1].stats()["computed_tokens"] == computed
            assert (server.call("/flush_cache")[0] == 200) == (mode != "in_place")
        finally:
            server.ok("/continue_generation", b"")
        last, expected = list(stream)[-1], queued.result()["output_ids"]
    assert last["output_ids"] == (expected[: len(last["output_ids"])] if mode == "abort" else expected)
    assert last["meta_info"]["finish_reason"]["type"] == ("abort" if mode == "abort" else "length")


def test_info_routes_under_both_names(server, workers):
    assert server.ok("/health_generate") == ""
    assert server.ok("/model_info") == server.ok("/get_model_info")
    assert server.ok("/model_info")["architectures"] == ["LlamaForCausalLM"]
    assert len(server.ok("/get_server_info")["internal_states"]) == len(workers)
    stream = server.events("/generate", {"input_ids": IDS, "sampling_params": ENDLESS})
    next(stream)
    load, older = server.ok("/v1/loads?include=core")["loads"][-1], server.ok("/get_load")[-1]
    stream.close()
    assert (
        load["num_running_reqs"] == older["num_reqs"] == 1 and min(load["num_used_tokens"], older["num_tokens"]) >= 48
    )
    wait_until(workers[-1].is_idle)


def test_metrics_count_a_request_once(server):
    def totals():
        found = {}
        for family in text_string_to_metric_families(server.ok("/metrics")):
            for sample in family.samples:
                if sample.name.startswith("sglang:"):  # the others are of the process, and not of a model
                    assert sample.labels["model_name"] == REAL_MODEL
                found[sample.name.removeprefix("sglang:")] = (
                    found.get(sample.name.removeprefix("sglang:"), 0) + sample.value
                )
        return found

    before = totals()
    server.generate(IDS, **GREEDY, ignore_eos=True)
    after = totals()
    expected = {"prompt_tokens_total": 40, "generation_tokens_total": 6, "num_requests_total": 1}
    expected |= {"time_to_first_token_seconds_count": 1, "e2e_request_latency_seconds_count": 1}
    assert {name: after[name] - before[name] for name in expected} == expected
    assert after["gen_throughput"] > 0
    assert {
        "num_running_reqs",
        "num_queue_reqs",
        "cache_hit_rate",
        "token_usage",
        "num_decode_transfer_queue_reqs",
    } <= set(after)


def test_one_id_finds_a_request_in_every_log(split):
    with split.open("/v1/completions", {"prompt": "a", "rid": "mine\nforged line"}) as reply:
        request_id = reply.headers["X-Request-ID"]
    for needle in (request_id, "mine"):
        wait_until(lambda: sorted(re.findall(rf"(\w+) INFO .*{needle}", split.log)) == ["decode", "prefill", "router"])  # noqa: B023
    assert "\nforged line" not in split.log
    assert split.ok("/v1/completions", {"prompt": "a"}, headers={"X-Request-ID": "trace-7"})["id"] == "trace-7"
