"""How fast KV moves between two processes, and what the handoff adds to the time to first token.

python -m benchmarks.transfer pages
python -m benchmarks.transfer handoff
"""

import argparse
import asyncio
import multiprocessing
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import uvloop

from baton.backends.pool import sealed_file
from baton.core.handoff.protocol import Ready
from baton.engine.disagg.handshake import Handshaker
from baton.engine.disagg.link import Hello, LinkPurpose
from baton.layout.parallel import Shard
from baton.memory.allocation import map_shared, reserve
from baton.runtime import net
from baton.transport.receive_regions import Extent, Piece, RegionSlice
from baton.transport.selection import Transports
from tests.servers import REAL_MODEL, Pair

PAGE_BYTES = 360 * 2**10  # 16 tokens of SmolLM2-135M
STRIDE_BYTES = PAGE_BYTES + 64
PAGES = 128
POOL_BYTES = 2 * PAGES * STRIDE_BYTES
SOURCES, TARGETS = ([slot * STRIDE_BYTES for slot in random.Random(seed).sample(range(256), PAGES)] for seed in (0, 1))
ROUNDS = 41
PROMPT_TOKENS = 2048
PROMPTS = 9


def pages_of(memory, starts):
    return [memory[start : start + PAGE_BYTES] for start in starts]


def touched_pool():
    pool = reserve(POOL_BYTES, "a pool")
    pool[:] = 1
    return pool.data


async def receive(port, raw):
    """Serve each round as the sender names it, until it hangs up."""
    pool, links = touched_pool(), {}
    for backend in ("tcp", "shm"):
        links[backend] = await Handshaker(Hello({}, ""), None, Transports(backend, pool, None)).call(
            "127.0.0.1", port, LinkPurpose(shard=Shard())
        )
    pages = pages_of(pool, TARGETS)

    def receive_raw():
        for page in pages:
            while page:
                page = page[raw.recv_into(page) :]
        raw.send(b"!")

    def serve(link):
        link.transport.open_region(0, [Extent(start, PAGE_BYTES) for start in TARGETS])
        return link.run(lambda message: link.channel.send(message) if message.transfer else receive_raw())

    await asyncio.gather(*map(serve, links.values()))


async def send(listener, raw):
    descriptor = sealed_file(POOL_BYTES)
    shared = map_shared(descriptor, POOL_BYTES)
    shared[:] = np.random.default_rng(0).integers(256, size=POOL_BYTES, dtype=np.uint8)
    handshaker = Handshaker(Hello({}, ""), None, Transports("auto", shared.data, descriptor))
    tcp, shm = [await handshaker.answer((await asyncio.get_running_loop().sock_accept(listener))[0]) for _ in range(2)]
    echoes = asyncio.Queue()
    running = asyncio.gather(tcp.run(echoes.put_nowait), shm.run(echoes.put_nowait))
    sources, targets = pages_of(shared.data, SOURCES), pages_of(touched_pool(), TARGETS)

    pieces = [Piece(start, RegionSlice(index, 0, PAGE_BYTES)) for index, start in enumerate(SOURCES)]

    async def over(link):
        await link.transport.write(0, pieces)
        if link is tcp:  # a write over shm is acknowledged already
            link.channel.send(Ready(1))
            await echoes.get()

    async def raw_socket():
        tcp.channel.send(Ready(0))
        for page in sources:
            raw.sendall(page)
        raw.recv(1)

    async def memcpy():
        for source, target in zip(sources, targets, strict=True):
            target[:] = source

    ways = {"raw socket": raw_socket, "tcp": lambda: over(tcp), "memcpy": memcpy, "shm": lambda: over(shm)}
    times_s = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):  # in turn, so that a noisy moment hits all alike
        for name, move in ways.items():
            started_s = time.perf_counter()
            await move()
            times_s[name].append(time.perf_counter() - started_s)
    tcp.channel.close(), shm.channel.close()
    await running
    return {name: median(each[1:]) for name, each in times_s.items()}


def measure_pages():
    with net.bind("127.0.0.1", 0) as listener:
        net.listen(listener)
        near = socket.create_connection(listener.getsockname())
        far = listener.accept()[0]
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        receiver = multiprocessing.get_context("fork").Process(target=lambda: uvloop.run(receive(port, far)))
        receiver.start()
        times_s = uvloop.run(send(listener, near))
        receiver.join()
    for name, seconds in times_s.items():
        print(f"{name:10} {seconds * 1e3:6.2f} ms {PAGES * PAGE_BYTES / seconds / 1e9:6.2f} GB/s")
    for name, baseline in (("tcp", "raw socket"), ("shm", "memcpy")):
        print(f"{name} / {baseline}: {times_s[baseline] / times_s[name]:.2f}x")


def time_handoff(pair, tokens):
    """Seconds from prefill's log line for its last chunk, and from the request, to the client's first event."""
    body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 2}} | pair.fields()
    with ThreadPoolExecutor(1) as pool:
        started_s = time.monotonic()
        prefilled = pool.submit(pair.prefill.ok, "/generate", body)
        events = pair.decode.events("/generate", body)
        next(events)
        first_token_s = time.monotonic()
        *_, last = events
        prefilled.result()
    assert last["meta_info"]["transferred_tokens"] == len(tokens)
    computed_s = float(re.findall(r"ready to send at ([\d.]+)", pair.prefill.log)[-1])  # on the host's one clock
    return first_token_s - computed_s, first_token_s - started_s


def measure_handoffs():
    draw, flags = random.Random(0), ["--log-level=debug", "--max-total-tokens=32768"]
    with (
        Pair(REAL_MODEL, [*flags, "--disaggregation-transfer-backend=tcp"], flags) as tcp,
        Pair(REAL_MODEL, [*flags, "--disaggregation-transfer-backend=shm"], flags) as shm,
    ):
        prompts = [[draw.randrange(100, 40000) for _ in range(PROMPT_TOKENS)] for _ in range(PROMPTS)]
        rounds = [[time_handoff(pair, prompt) for pair in (tcp, shm)] for prompt in prompts]
    for name, times_s in zip(("tcp", "shm"), zip(*rounds, strict=True), strict=True):
        handoff_ms, total_ms = np.median(times_s, axis=0) * 1e3
        shares = [handoff_s / total_s for handoff_s, total_s in times_s]
        print(f"{name}: {handoff_ms:.1f} ms of {total_ms:.0f} ms; median {median(shares):.2%}, worst {max(shares):.2%}")


if __name__ == "__main__":
    benchmarks = {"pages": measure_pages, "handoff": measure_handoffs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    benchmarks[parser.parse_args().benchmark]()
