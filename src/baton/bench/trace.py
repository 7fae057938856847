"""A trace as requests to send: when each arrives, and what its prompt is."""

import math
from itertools import accumulate
from pathlib import Path
from random import Random

from msgspec import Struct

from baton.bench.trace_cells import BLOCK_TOKENS
from baton.bench.trace_file import read_trace_file
from baton.bench.workloads import ORDINARY_TOKENS


class TraceRequest(Struct, frozen=True, gc=False):
    number: int  # its place in the order of arrival
    arrival_s: float  # after the first request
    prompt_tokens: int  # 0 for a text, whose length depends on the tokenizer
    output_tokens: int
    block_ids: tuple[int, ...] = ()  # equal ids are equal parts of a prompt
    block_tokens: float = BLOCK_TOKENS
    text: str | None = None


def load_trace(
    path: Path | str, *, count: int | None = None, scale_lengths: float = 1.0, request_rate: float | None = None
) -> list[TraceRequest]:
    """The first `count` requests to arrive. A text is never scaled, but its answer is."""
    file = read_trace_file(Path(path))
    rows = sorted(range(len(file.arrivals_s)), key=file.arrivals_s.__getitem__)[:count]
    arrivals_s = _paced([file.arrivals_s[row] for row in rows], request_rate)
    block_tokens = file.block_tokens * scale_lengths
    return [
        TraceRequest(
            number,
            arrivals_s[number],
            0 if file.texts[row] else round(file.prompt_tokens[row] * scale_lengths) or 1,
            round(file.output_tokens[row] * scale_lengths) or 1,
            file.block_ids[row],
            block_tokens,
            file.texts[row],
        )
        for number, row in enumerate(rows)
    ]


def prompt_token_ids(request: TraceRequest, seed: int) -> list[int]:
    """Random tokens. Requests share the blocks that the trace says they share, and nothing with another seed."""
    tokens: list[int] = []
    for place, block_id in enumerate(request.block_ids, 1):
        end = min(math.ceil(place * request.block_tokens), request.prompt_tokens)
        tokens += Random(f"{seed} block {block_id}").choices(ORDINARY_TOKENS, k=end - len(tokens))
    rest = request.prompt_tokens - len(tokens)
    return tokens + Random(f"{seed} request {request.number}").choices(ORDINARY_TOKENS, k=rest)


def _paced(times_s: list[float], request_rate: float | None) -> list[float]:
    """From zero, and stretched to the rate. Requests with no pattern of their own get Poisson arrivals."""
    if request_rate is None or len(times_s) == 1:
        return [round(time_s - times_s[0], 6) for time_s in times_s]
    if times_s[0] == times_s[-1]:
        rng = Random(0)
        times_s = list(accumulate(rng.expovariate(1) for _ in times_s))
    stretch = (len(times_s) - 1) / request_rate / (times_s[-1] - times_s[0])
    return [round((time_s - times_s[0]) * stretch, 6) for time_s in times_s]
