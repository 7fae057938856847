"""The kinds of traffic. Prompts are random token ids, so a cache helps only where a prefix is repeated."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from statistics import mean
from typing import NamedTuple, TypeVar

from baton.bench.timed_request import TimedClient, TokenTimes

ORDINARY_TOKENS = range(1000, 30000)  # inside every common vocabulary, and clear of its special tokens

Result = TypeVar("Result")


class Round(NamedTuple):
    figures: dict[str, float]
    timings: Sequence[TokenTimes]


def single(probe: TimedClient, rng: Random) -> Round:
    """One stream, 32 tokens in and 128 out."""
    timing = probe.complete(_prompt(rng, 32), 128)
    if len(timing.arrivals_s) < 2:  # the server sent the answer in one piece
        return Round({"decode_tokens_per_s": 128 / timing.first_token_s}, [timing])
    return Round({"decode_tokens_per_s": 127 / sum(timing.gaps_s)}, [timing])


def prefill(probe: TimedClient, rng: Random, prompt_tokens: int = 2048) -> Round:
    """One prompt of 2,048 tokens."""
    timing = probe.complete(_prompt(rng, prompt_tokens), 1)
    return Round({"prompt_tokens_per_s": prompt_tokens / timing.first_token_s}, [timing])


def batch(probe: TimedClient, rng: Random, streams: int = 16) -> Round:
    """16 requests at once, 128 tokens in and 128 out."""
    return _throughput(_together([partial(probe.complete, _prompt(rng, 128), 128) for _ in range(streams)]))


def chat(probe: TimedClient, rng: Random) -> Round:
    """8 conversations of 3 turns behind one 1,024-token system prompt; 64 new tokens in and 32 out a turn."""
    system = _prompt(rng, 1024)

    def converse(turns: list[int]) -> list[TokenTimes]:
        return [probe.complete(system + turns[:end], 32) for end in (64, 128, 192)]

    conversations = _together([partial(converse, _prompt(rng, 192)) for _ in range(8)])
    return _throughput([timing for conversation in conversations for timing in conversation])


def interference(probe: TimedClient, rng: Random) -> Round:
    """4 streams of 256 tokens, while 3 prompts of 1,024 tokens arrive a second apart."""

    def arrive(delay_s: float, prompt: list[int]) -> TokenTimes:
        time.sleep(delay_s)
        return probe.complete(prompt, 2)

    streams = [partial(probe.complete, _prompt(rng, 16), 256) for _ in range(4)]
    timings = _together([*streams, *(partial(arrive, delay_s, _prompt(rng, 1024)) for delay_s in (1, 2, 3))])
    figures = {
        "longest_pause_ms": 1000 * max((gap for timing in timings[:4] for gap in timing.gaps_s), default=0),
        "long_first_token_s": mean(timing.first_token_s for timing in timings[4:]),
    }
    return Round(figures, timings)


def long_prompt(probe: TimedClient, rng: Random) -> Round:
    """One prompt of 8,000 tokens."""
    return prefill(probe, rng, 8000)


def crowd(probe: TimedClient, rng: Random) -> Round:
    """160 requests at once, 128 tokens in and 128 out."""
    return batch(probe, rng, 160)


WORKLOADS: dict[str, Callable[[TimedClient, Random], Round]] = {
    workload.__name__: workload for workload in (single, prefill, batch, chat, interference, long_prompt, crowd)
}


def warm_up(probe: TimedClient, rng: Random) -> None:
    probe.complete(_prompt(rng, 16), 8)


def _prompt(rng: Random, length: int) -> list[int]:
    return rng.choices(ORDINARY_TOKENS, k=length)


def _together(clients: Sequence[Callable[[], Result]]) -> list[Result]:
    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(lambda client: client(), clients))


def _throughput(timings: Sequence[TokenTimes]) -> Round:
    elapsed_s = max(timing.arrivals_s[-1] for timing in timings) - min(timing.sent_s for timing in timings)
    return Round({"output_tokens_per_s": sum(timing.output_tokens for timing in timings) / elapsed_s}, timings)
