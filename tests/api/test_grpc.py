"""The `SglangScheduler` service through a real gRPC client."""

import time

import grpc
import numpy as np
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.servers import REAL_MODEL, free_port, serve, wait_until

IDS = list(range(3000, 3020))
KEY, OTHER, ADMIN = ([("authorization", f"Bearer {key}")] for key in ("key", "other", "admin"))


@pytest.fixture(scope="module")
def bootstrap_port():
    return free_port()


@pytest.fixture(scope="module")
def stubs(bootstrap_port):
    flags = (
        "--grpc-mode",
        "--api-key",
        "key,other",
        "--admin-api-key=admin",
        "--disaggregation-bootstrap-port",
        bootstrap_port,
        "--disaggregation-mode",
    )
    servers = [serve(REAL_MODEL, *flags, role, "--max-running-requests", 2) for role in ("prefill", "decode")]
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    try:
        wait_until(lambda: all("grpc://" in server.log for server in servers), 120)
        yield [SglangSchedulerStub(grpc.insecure_channel(f"127.0.0.1:{server.port}", pings)) for server in servers]
    finally:
        for server in servers:
            server.__exit__()


def request(name="r", params=None, **fields):
    sampling = {"max_new_tokens": 5, "skip_special_tokens": True, **(params or {})}
    return pb.GenerateRequest(request_id=name, tokenized={"input_ids": IDS}, sampling_params=sampling, **fields)


@pytest.mark.parametrize("is_split", [False, True])
def test_generate_equals_http_and_indexes_its_samples(stubs, bootstrap_port, plain, is_split):
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    expected = plain.ok(
        "/generate", {"input_ids": IDS, "sampling_params": {"temperature": 0, "max_new_tokens": 5}, **scoring}
    )
    bootstrap = (
        {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap_port, "bootstrap_room": -5} if is_split else None
    )
    asked = request(params={"n": 2}, stream=True, disaggregated_params=bootstrap, **scoring)
    *of_prefill, replies = map(list, [stub.Generate(asked, metadata=KEY) for stub in stubs[not is_split :]])
    assert all([len(r.complete.output_ids) for r in each if r.HasField("complete")] == [1, 1] for each in of_prefill)
    for index in (0, 1):
        chunks = [reply.chunk for reply in replies if reply.HasField("chunk") and reply.chunk.index == index]
        [complete] = [
            reply.complete for reply in replies if reply.HasField("complete") and reply.complete.index == index
        ]
        assert [token for chunk in chunks for token in chunk.token_ids] == complete.output_ids == expected["output_ids"]
        assert complete.output_logprobs.token_logprobs == [
            entry[0] for entry in expected["meta_info"]["output_token_logprobs"]
        ]
        scores = [entry.value for entry in chunks[0].input_logprobs.token_logprobs][1:]
        assert scores == [entry[0] for entry in expected["meta_info"]["input_token_logprobs"][1:]]
        assert (complete.finish_reason, complete.prompt_tokens, len(complete.output_logprobs.top_logprobs)) == (
            "length",
            20,
            5,
        )


def test_grammars_stops_and_bias(stubs):
    [reply] = stubs[1].Generate(
        request(params={"regex": "ab;cdef", "stop": [";"], "logit_bias": {"81": 5}}), metadata=KEY
    )
    assert (reply.complete.finish_reason, reply.complete.matched_stop_str) == ("stop", ";")


def test_embed_equals_http(stubs, plain):
    reply = stubs[0].Embed(pb.EmbedRequest(request_id="e", tokenized={"input_ids": IDS}), metadata=KEY)
    assert np.array_equal(reply.embedding, plain.ok("/encode", {"input_ids": IDS})["embedding"])


def test_a_wait_in_the_queue_is_no_timeout_and_abort_ends_it(stubs):
    stub = stubs[1]
    blocker = stub.Generate(
        request("long", {"n": 2, "max_new_tokens": 8000, "ignore_eos": True}, stream=True), metadata=KEY
    )
    next(blocker)
    queued = stub.Generate(request("longer"), metadata=KEY)
    wait_until(lambda: stub.GetLoads(pb.GetLoadsRequest(), metadata=KEY).loads[0].num_waiting_reqs == 1)
    time.sleep(2)  # twenty pings, where a default server hangs up at the third
    stub.Abort(pb.AbortRequest(request_id="longer"), metadata=OTHER)  # not its request
    assert not stub.FlushCache(common_pb2.FlushCacheRequest(), metadata=ADMIN).success
    for _ in range(2):
        assert stub.Abort(pb.AbortRequest(request_id="long"), metadata=KEY).success
    assert [reply.complete.finish_reason for reply in blocker if reply.HasField("complete")] == ["abort", "abort"]
    assert next(queued).complete.finish_reason == "length"


def test_info_health_and_errors(stubs):
    assert stubs[0].HealthCheck(pb.HealthCheckRequest()).healthy
    info = stubs[0].GetModelInfo(pb.GetModelInfoRequest(), metadata=KEY)
    assert (info.served_model_name, info.vocab_size, info.eos_token_ids) == (REAL_MODEL, 49152, [2])
    assert (
        stubs[0].GetServerInfo(pb.GetServerInfoRequest(), metadata=KEY).server_args["disaggregation_mode"] == "prefill"
    )
    for asked, metadata, code, words in [
        (request(), None, grpc.StatusCode.UNAUTHENTICATED, "--api-key"),
        (request(params={"top_p": 7}), KEY, grpc.StatusCode.INVALID_ARGUMENT, "top_p"),
        (request(lora_id="x"), KEY, grpc.StatusCode.INVALID_ARGUMENT, "not supported"),
    ]:
        with pytest.raises(grpc.RpcError) as failure:
            list(stubs[1].Generate(asked, metadata=metadata))
        assert failure.value.code() == code and words in failure.value.details()


def test_a_draining_worker_is_not_healthy():
    server = serve(REAL_MODEL, "--grpc-mode")
    try:
        wait_until(lambda: "grpc://" in server.log, 120)
        stub = SglangSchedulerStub(grpc.insecure_channel(f"127.0.0.1:{server.port}"))
        answer = stub.Generate(request(params={"max_new_tokens": 8000, "ignore_eos": True}, stream=True))
        next(answer)
        server.process.terminate()
        wait_until(lambda: "waiting up to" in server.log)
        health = stub.HealthCheck(pb.HealthCheckRequest())
        answer.cancel()
        assert (health.healthy, health.message) == (False, "the worker is draining")
        assert server.process.wait(10) == 0
    finally:
        server.__exit__()
