"""What the largest requests cost, and how long they pause a stream: `python -m benchmarks.stalls [WORDS]`.

Each shape gets a new server with a tiny model, so that little of the time is the model's and no memory is left over
from another shape. It is sent at a tenth of its limit, at the limit, and then again beside a stream.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

from tests.largest import SHAPES, MemoryGrowth, Shape, launch, send, write_model, write_wide_model
from tests.servers import Server

CAP_BYTES = 8 * 2**30
STREAM = {"prompt": [7], "max_tokens": 8000, "ignore_eos": True, "temperature": 0, "stream": True}


class Bystander(threading.Thread):
    """Reads one stream after another, and notes the longest wait for a token."""

    def __init__(self, server: Server) -> None:
        super().__init__(daemon=True)
        self.longest_pause_s = 0.0
        self.is_reading, self.is_wanted = threading.Event(), True
        self._server = server

    def run(self) -> None:
        while self.is_wanted:
            latest_s = None  # a new stream waits in the queue like any request, and that is no pause
            with self._server.open("/v1/completions", STREAM) as reply:
                for line in reply:
                    assert b'"error"' not in line[:16], line
                    now_s = time.monotonic()
                    self.longest_pause_s, latest_s = max(self.longest_pause_s, now_s - (latest_s or now_s)), now_s
                    self.is_reading.set()
                    if not self.is_wanted:
                        return


def cost(server: Server, shape: Shape, size: int, growth: MemoryGrowth) -> tuple[float, float]:
    """Seconds, and the most MB that a process has grown so far."""
    requests = shape.requests(size)
    server.ok("/flush_cache?timeout=60", b"")
    started_s = time.monotonic()
    send(server, requests)
    return time.monotonic() - started_s, growth.most_bytes() / 1e6


def longest_pause_s(server: Server, shape: Shape) -> tuple[float, int]:
    requests, bystander = shape.requests(shape.largest), Bystander(server)
    server.ok("/flush_cache?timeout=60", b"")
    bystander.start()
    assert bystander.is_reading.wait(30), "the stream did not begin"
    status, _ = send(server, requests)
    time.sleep(0.3)  # for what a request does after its reply
    assert bystander.is_alive(), "the stream failed"
    bystander.is_wanted = False
    bystander.join()
    return bystander.longest_pause_s, status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the shapes whose names have one of these")
    parser.add_argument("--command", choices=["up", "serve"], default="up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        narrow, wide = write_model(Path(folder, "narrow")), write_wide_model(Path(folder, "wide"))
        print(f"{'shape':24} status  pause ms   s at 1/10  s at limit   MB at 1/10  MB at limit")
        for name, shape in SHAPES.items():
            if arguments.words and not any(word in name for word in arguments.words):
                continue
            with launch(arguments.command, wide if shape.is_wide else narrow) as server:
                with MemoryGrowth(server, CAP_BYTES) as growth:
                    tenth_s, tenth_mb = cost(server, shape, shape.largest // 10, growth)
                    whole_s, whole_mb = cost(server, shape, shape.largest, growth)
                pause_s, status = longest_pause_s(server, shape)
            figures = f"{1000 * pause_s:9.0f} {tenth_s:11.2f} {whole_s:11.2f} {tenth_mb:12.0f} {whole_mb:12.0f}"
            print(f"{name:24} {status:6} {figures}", flush=True)


if __name__ == "__main__":
    main()
