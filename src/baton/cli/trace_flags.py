"""The flags that choose a trace and judge its requests, which `baton bench` and `baton plan` share."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from baton.bench.trace import TraceRequest, load_trace
from baton.core.slo import DEFAULT_SLO, Slo


def add_trace_flags(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    """A flag that is left out is None, so that a command can refuse one that would do nothing."""
    group = parser.add_argument_group("trace")
    group.add_argument(
        "--trace", type=Path, required=required, metavar="FILE", help="requests and their times, as CSV, JSONL or JSON"
    )
    group.add_argument("--num-prompts", type=_positive(int), metavar="N", help="take the first N (default: all)")
    group.add_argument(
        "--scale-lengths",
        type=_positive(float, 1000),
        metavar="X",
        help="multiply prompt and answer lengths (default: 1)",
    )
    group.add_argument(
        "--request-rate",
        type=_positive(float),
        metavar="R",
        help="stretch the arrivals to a mean of R a second; inf sends all at once (default: the trace's own times)",
    )
    group.add_argument(
        "--slo",
        type=_slo,
        metavar="LIMITS",
        help="what each request must keep to: ttft (first token), itl (its 99th-percentile gap), "
        f"tpot (its mean gap), e2e (last token) (default: {DEFAULT_SLO})",
    )


def read_trace(arguments: argparse.Namespace) -> list[TraceRequest]:
    return load_trace(
        arguments.trace,
        count=arguments.num_prompts,
        scale_lengths=arguments.scale_lengths or 1.0,
        request_rate=arguments.request_rate,
    )


def read_slo(arguments: argparse.Namespace) -> Slo:
    return arguments.slo or DEFAULT_SLO


def _positive(kind: Callable[[str], float], most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        with suppress(ValueError):
            if 0 < (value := kind(text)) <= most:
                return value
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"give {wanted} above 0" + (f", up to {most}" if most < math.inf else ""))

    return number


def _slo(text: str) -> Slo:
    try:
        return Slo.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
