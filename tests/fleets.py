"""Helpers for tests that change a router's workers while clients use it."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.servers import BATON, wait_until

SMALL = ("--threads", 1, "--max-total-tokens", 4096, "--served-model-name", "tiny")
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
ASK = {"input_ids": list(range(100, 170)), "sampling_params": GREEDY, "return_logprob": True}


def answer(server, adapter=None):
    return server.ok("/generate", ASK | {"lora_path": adapter})["meta_info"]["output_token_logprobs"]


def described(router, url):
    return next(worker for worker in router.ok("/workers")["workers"] if worker["url"] == url)


def problems(router):
    return [worker["problem"] for worker in router.ok("/workers")["workers"]]


def wait_for_standby(router, url):
    """Returns the reason."""
    return wait_until(lambda: "standby" in (problem := described(router, url)["problem"] or "") and problem, 60)


def status_code(url):
    return subprocess.run([*BATON, "status", "--url", url], capture_output=True).returncode


@contextmanager
def asking(router):
    """Gives the list to which a client adds its answers, in order. Every request must succeed."""
    stop, answers = threading.Event(), []

    def keep_asking():
        while not stop.wait(0.02):
            answers.append(answer(router))

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(keep_asking)
        try:
            wait_until(lambda: answers or client.done(), 30)
            yield answers
        finally:
            stop.set()
            client.result()
