"""Under `--handoff auto`, only the workers that compute with a prompt prepare it, and each does so once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from tests.images.reference import draw, saved, write_idefics3
from tests.servers import Pair, wait_until

FLAGS = ("--threads", 1, "--max-total-tokens", 4096, "--allowed-media-domains", "127.0.0.1")
THRESHOLD = 512
SHORT, LONG = 1, THRESHOLD + 1
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
SALTS = count()


class Images(BaseHTTPRequestHandler):
    """Each preparation of a prompt fetches its image. The second fetch is the prefill worker's."""

    def do_GET(self):
        self.server.fetches.append(self.path)
        is_second = self.server.fetches.count(self.path) == 2
        if is_second and self.path == "/held":
            self.server.release.wait(30)
        self.send_response(404 if is_second and self.path == "/gone" else 200)
        self.end_headers()
        self.wfile.write(saved(draw(20, 20)))

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def images():
    with ThreadingHTTPServer(("127.0.0.1", 0), Images) as server:
        server.fetches, server.release = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def pair(model):
    with Pair(model, FLAGS, FLAGS) as pair:
        yield pair


@pytest.fixture(scope="module")
def router(pair):
    with pair.router("--handoff", "auto", "--handoff-threshold", THRESHOLD) as router:
        wait_until(lambda: all(worker["healthy"] for worker in router.ok("/workers")["workers"]))
        yield router


def request(images, path, words, **fields):
    return {
        "text": "<image>" + " a" * words,
        "image_data": f"http://127.0.0.1:{images.server_port}{path}",
        "sampling_params": GREEDY,
        "return_logprob": True,
        "cache_salt": str(next(SALTS)),
        **fields,
    }


def wait_until_idle(router, pair):
    wait_until(lambda: not any(worker["load"] for worker in router.ok("/workers")["workers"]))
    pair.prefill.wait_until_idle(), pair.decode.wait_until_idle()


@pytest.mark.parametrize(("words", "preparations"), [(SHORT, 1), (LONG, 2)])
def test_a_prompt_is_prepared_once_by_each_worker_that_computes_with_it(router, pair, images, words, preparations):
    routed = router.ok("/generate", request(images, f"/{words}", words))["meta_info"]
    assert images.fetches.count(f"/{words}") == preparations
    assert bool(routed["transferred_tokens"]) == (words == LONG)
    alone = pair.decode.ok("/generate", request(images, "/alone", words))["meta_info"]
    assert routed["output_token_logprobs"] == alone["output_token_logprobs"]
    wait_until_idle(router, pair)


def test_a_request_that_decode_refuses_never_reaches_prefill(router, pair, images):
    body = request(images, "/refused", LONG, sampling_params={"max_new_tokens": 10**6})
    status, reply = router.call("/generate", body)
    assert (status, reply["error"]["param"]) == (400, "max_new_tokens")
    assert images.fetches.count("/refused") == 1
    wait_until_idle(router, pair)


def test_a_refusal_by_prefill_reaches_the_client_and_frees_decode(router, pair, images):
    status, reply = router.call("/generate", request(images, "/gone", LONG))
    assert status == 400 and "answered 404" in reply["error"]["message"]
    wait_until_idle(router, pair)


def test_an_abort_while_prefill_prepares_frees_both_workers(router, pair, images):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(router.ok, "/generate", request(images, "/held", LONG, rid="held"))
        try:
            wait_until(lambda: images.fetches.count("/held") == 2)
            router.ok("/abort_request", {"rid": "held"})
            assert answer.result(10)["meta_info"]["finish_reason"]["type"] == "abort"
        finally:
            images.release.set()
    wait_until_idle(router, pair)


def test_a_pair_whose_handoff_fails_at_once_is_not_tried_again(model, images):
    """The transports differ, so decode fails before prefill has prepared the prompt."""
    backend = "--disaggregation-transfer-backend"
    with (
        Pair(model, (*FLAGS, backend, "shm"), (*FLAGS, backend, "tcp")) as pair,
        pair.router("--handoff", "auto", "--handoff-threshold", THRESHOLD) as router,
    ):
        wait_until(lambda: all(worker["healthy"] for worker in router.ok("/workers")["workers"]))
        for path in ("/first", "/next"):
            assert router.ok("/generate", request(images, path, LONG))["meta_info"]["transferred_tokens"] == 0
        assert images.fetches.count("/next") == 1
        wait_until_idle(router, pair)
