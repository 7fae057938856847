"""A check of KV handoffs and cache tiers for a KV pool in device memory. Without a GPU, the CPU stands in."""

import pytest
import torch

from tests.servers import Server, serve, wait_until

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRANSPORTS = [("auto", "shm"), ("tcp", "tcp")]  # what the flag asks for, and what that must give
PAGE_TOKENS = 16
PROMPT = list(range(1000, 1000 + 2 * PAGE_TOKENS + 3))
GREEDY = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
FLAGS = (
    *("--backend=torch", "--attention-backend=triton", f"--device={DEVICE}", "--dtype=float32"),
    *(f"--page-size={PAGE_TOKENS}", "--max-total-tokens=256", "--handoff=always"),
    *("--enable-hierarchical-cache", "--hicache-storage-prefetch-policy=wait_complete"),
    *("--hicache-write-policy=write_through", "--hicache-size=0.01"),
)


def assert_same(answer, expected):
    (logprobs, tokens, _), (expected_logprobs, expected_tokens, _) = (
        zip(*each["meta_info"]["output_token_logprobs"], strict=True) for each in (answer, expected)
    )
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)


def cpu_answer(model):
    with serve(model) as server:
        return server.generate(PROMPT, **GREEDY)


def check_handoff_and_storage_hit(model, tmp_path, expected, backend, transport):
    flags = f"--disaggregation-transfer-backend={backend}", f"--hicache-storage-path={tmp_path / 'kv'}"
    with Server("up", "--model-path", model, *FLAGS, *flags) as server:
        prefill, decode = server.worker("prefill"), server.worker("decode")
        assert_same(server.generate(PROMPT, **GREEDY), expected)
        assert decode.ok("/server_info")["transports"] == [transport]

        def storage():
            return prefill.ok("/server_info")["tiers"]["storage"]

        wait_until(lambda: storage()["written_bytes"])
        for worker in (prefill, decode):
            worker.wait_until_idle()
            worker.ok("/flush_cache", b"")
            worker.ok("/flush_cache?tier=host", b"")
        reversed_answer = server.generate(PROMPT[::-1], **GREEDY)  # or the freed pages would keep the right bytes
        assert_same(server.generate(PROMPT, **GREEDY), expected)
        assert storage()["hit_pages"] == 2 and not storage()["faults"]

        if transport == "shm":
            for _ in range(2):
                status, reply = server.call("/release_memory_occupation", {})
                assert status == 400 and "CUDA IPC" in reply["error"]["message"]
            assert not any(worker.ok("/server_info")["released_memory"] for worker in (prefill, decode))
        else:
            server.ok("/release_memory_occupation", {})
            server.ok("/resume_memory_occupation", {})
            assert_same(server.generate(PROMPT[::-1], **GREEDY), reversed_answer)  # sent on from the host tier
            assert prefill.ok("/server_info")["tiers"]["host"]["hit_pages"] == 2
