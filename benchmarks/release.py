"""How much memory a release gives back: `python -m benchmarks.release [FLAGS OF baton serve]`, on Linux."""

import sys
import time

import psutil

from baton.checkpoint.checkpoint import open_checkpoint
from baton.config import EngineConfig, make_config
from baton.sizing.pool_plan import page_layout
from benchmarks.prompts import prompt
from tests.servers import REAL_MODEL, serve

POOL_TOKENS, PROMPT_TOKENS, MB = 4096, 256, 1e6


def resident_bytes(server):
    """With each page that processes share counted once."""
    process = psutil.Process(server.process.pid)
    return sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])


def timed_s(server, path, body):
    started_s = time.perf_counter()
    server.ok(path, body)
    return time.perf_counter() - started_s


def main(flags):
    checkpoint = open_checkpoint(REAL_MODEL)
    with serve(REAL_MODEL, "--max-total-tokens", POOL_TOKENS, *flags) as server:
        for _ in range(POOL_TOKENS // PROMPT_TOKENS):
            server.generate(prompt(PROMPT_TOKENS), max_new_tokens=1)
        info = server.ok("/server_info")
        config = make_config(EngineConfig, {name: info[name] for name in ("model_path", "page_size", "kv_cache_dtype")})
        kv_bytes = server.stats()["cached_pages"] * page_layout(config, checkpoint).page_bytes
        sizes = {"kv_cache": kv_bytes, "weights": checkpoint.weight_bytes}
        first_bytes = resident_bytes(server)
        for tag, size_bytes in sizes.items():
            before_bytes = resident_bytes(server)
            seconds = timed_s(server, "/release_memory_occupation", {"tags": [tag]})
            freed_bytes = before_bytes - resident_bytes(server)
            print(f"{tag}: {freed_bytes / MB:.0f} MB of {size_bytes / MB:.0f} MB in {seconds:.2f} s")
        last_bytes = resident_bytes(server)
        share = (first_bytes - last_bytes) / sum(sizes.values())
        print(f"both: {share:.1%} (goal 90%); the worker went from {first_bytes / MB:.0f} to {last_bytes / MB:.0f} MB")
        print(f"resume: {timed_s(server, '/resume_memory_occupation', {}):.2f} s")
        print(f"update from disk: {timed_s(server, '/update_weights_from_disk', {'model_path': REAL_MODEL}):.2f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
