"""SGLang's routers in front of Baton's workers: each of them, over each protocol, and across hosts."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from baton.checkpoint.hub import find_folder
from tests import routers
from tests.features import CHAT, GENERATE, comparable
from tests.namespaces import two_hosts
from tests.routers import MINI_BALANCER, SGLANG_ROUTER, SMG
from tests.servers import BATON, REAL_MODEL, Endpoint, free_port, serve, wait_until

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def pair():
    with routers.local_pair() as pair:
        yield pair


@pytest.fixture(scope="module", params=[SMG, MINI_BALANCER])
def router(request, pair):
    with routers.in_front_of(pair, request.param) as router:
        yield router


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", routers.REQUESTS)
def test_http_answers_equal_the_plain_workers(router, pair, plain, name, stream):
    routers.check_answer(router, pair.decode, plain, name, stream)


def test_http_refuses_a_bad_request_at_once(router, pair):
    routers.check_bad_request(router, pair)


def test_http_frees_both_workers_when_a_client_leaves(router, pair):
    routers.check_leaving(router, pair, stream=True)


class GrpcWorker:
    def __init__(self, server):
        self.url = f"grpc://127.0.0.1:{server.port}"
        self.stub = SglangSchedulerStub(grpc.insecure_channel(f"127.0.0.1:{server.port}"))

    def stats(self):
        return self.stub.GetServerInfo(pb.GetServerInfoRequest()).scheduler_info

    is_idle = Endpoint.is_idle

    def flush(self):
        assert self.stub.FlushCache(common_pb2.FlushCacheRequest(timeout_s=5)).success


@pytest.fixture(scope="module")
def grpc_pair():
    port = free_port()
    flags = ("--grpc-mode", "--disaggregation-bootstrap-port", port, "--disaggregation-mode")
    with ExitStack() as stack:
        servers = [stack.push(serve(*routers.local_model(), *flags, role)) for role in ("prefill", "decode")]
        wait_until(lambda: all("grpc://" in server.log for server in servers), 120)
        yield SimpleNamespace(prefill=GrpcWorker(servers[0]), decode=GrpcWorker(servers[1]), bootstrap_port=port)


@contextmanager
def over_grpc(kind, pair, *flags, **options):
    with routers.Router(kind, pair.prefill.url, pair.bootstrap_port, pair.decode.url, *flags, **options) as router:
        wait_until(lambda: router.call(*GREEDY["chat"])[0] == 200)  # it is ready before it has its tokenizer
        yield router


@pytest.fixture(scope="module", params=[SGLANG_ROUTER, SMG])
def grpc_router(request, grpc_pair):
    with over_grpc(request.param, grpc_pair, "--model-path", find_folder(REAL_MODEL)) as router:
        yield router


def greedy(name):
    """The gRPC request has no field for a seed."""
    path, body = routers.REQUESTS[name]
    if path == GENERATE:
        return path, body | {"model": REAL_MODEL, "sampling_params": body["sampling_params"] | {"temperature": 0}}
    return path, body | {"temperature": 0}


GREEDY = {name: greedy(name) for name in routers.REQUESTS}


def texts(path, answer):
    """Over gRPC the router writes the reply, so only its content is the workers'."""
    if path == GENERATE:
        return [each["text"] for each in (answer if isinstance(answer, list) else [answer])]
    return [each["message"]["content"] if path == CHAT else each["text"] for each in answer["choices"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["chat", "chat samples", "chat schema", "generate", "generate samples"])
def test_grpc_answers_equal_the_plain_workers(grpc_router, grpc_pair, plain, name, stream):
    path, body = GREEDY[name]
    expected = texts(path, plain.ok(path, body))
    grpc_pair.decode.flush()
    before = grpc_pair.decode.stats()["computed_tokens"]
    assert texts(path, routers.answer(grpc_router, path, body, stream)) == expected
    # Of six tokens, prefill makes the first. So decode has computed none of the prompt.
    assert grpc_pair.decode.stats()["computed_tokens"] - before == 5 * len(expected)


def test_grpc_scores_equal_the_plain_workers(grpc_router, plain):
    [got], expected = grpc_router.ok(*GREEDY["generate scores"]), plain.ok(*GREEDY["generate scores"])
    for key in ("input_token_logprobs", "output_token_logprobs"):
        assert got["meta_info"][key] == [entry[:2] for entry in expected["meta_info"][key]]


def test_grpc_bad_requests_do_not_count_against_the_workers(grpc_router, grpc_pair):
    for _ in range(12):
        status, reply = grpc_router.call(GENERATE, routers.TOO_LONG)
        assert status == (400 if grpc_router.kind == SMG else 500) and "context length" in str(reply)
    grpc_router.ok(*GREEDY["chat"])
    wait_until(lambda: grpc_pair.prefill.is_idle() and grpc_pair.decode.is_idle(), 2)


def test_grpc_frees_both_workers_when_a_client_leaves(grpc_router, grpc_pair):
    routers.check_leaving(grpc_router, grpc_pair, stream=True)


def test_smg_gets_the_tokenizer_from_a_worker_whose_files_it_cannot_see(grpc_pair, plain):
    hiding = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(find_folder(REAL_MODEL)))
    with over_grpc(SMG, grpc_pair, prefix=hiding) as router:
        for path, body in (GREEDY["chat"], GREEDY["completion batch"]):
            assert texts(path, router.ok(path, body)) == texts(path, plain.ok(path, body))


def test_sglang_router_on_another_host_than_the_workers(plain):
    expected = {name: plain.ok(*request) for name, request in routers.REQUESTS.items()}
    with two_hosts() as (front, back), ExitStack() as stack:
        flags = (
            *("--host", back.address, "--cluster-key", "shared-by-the-workers"),
            *("--disaggregation-allowed-hosts", back.address, "--disaggregation-mode"),
        )
        prefill, decode = (
            stack.push(serve(*routers.local_model(), *flags, role, command=(*back.prefix, *BATON)))
            for role in ("prefill", "decode")
        )
        stack.enter_context(front.entered())
        for worker in (prefill, decode):
            worker.url = f"http://{back.address}:{worker.port}"
            worker.ready()
        router = stack.enter_context(routers.Router(SGLANG_ROUTER, prefill.url, 8998, decode.url, prefix=front.prefix))
        for name, (path, body) in routers.REQUESTS.items():
            got = router.ok(path, body)
            assert routers.as_float32(comparable(got)) == routers.as_float32(comparable(expected[name]))
            if name == "generate":
                assert got["meta_info"]["transferred_tokens"] == got["meta_info"]["prompt_tokens"]
        routers.check_leaving(router, SimpleNamespace(prefill=prefill, decode=decode), stream=True)
