"""Measurements as tables for a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from baton.bench.measure import Measurement


def tables(measurements: Sequence[Measurement]) -> Group:
    return Group(_figures(measurements), _latencies(measurements))


def _figures(measurements: Sequence[Measurement]) -> Table:
    urls = list(dict.fromkeys(measurement.url for measurement in measurements))
    table = _table(["workload", "figure"], [*map(_short, urls), *(["first / others"] if len(urls) > 1 else [])])
    for workload in dict.fromkeys(measurement.workload for measurement in measurements):
        row = [measurement for measurement in measurements if measurement.workload == workload]
        for name in row[0].figures:
            first, *others = values = [measurement.figures[name] for measurement in row]
            ratios = [" ".join(f"{first / other:.2f}x" if other else "-" for other in others)] if others else []
            table.add_row(workload, name, *map(_number, values), *ratios)
    return table


def _latencies(measurements: Sequence[Measurement]) -> Table:
    table = _table(["workload", "server", "ms"], ["p50", "p90", "p99", "max"])
    for measurement in measurements:
        for name, percentiles in (("first token", measurement.first_token_ms), ("gap", measurement.token_gap_ms)):
            if percentiles:
                table.add_row(measurement.workload, _short(measurement.url), name, *map(_number, percentiles.values()))
    return table


def _table(labels: Sequence[str], numbers: Sequence[str | Text]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for label in labels:
        table.add_column(label, overflow="fold")
    for number in numbers:
        table.add_column(number, justify="right", overflow="fold")
    return table


def _short(url: str) -> Text:
    return Text(url.partition("://")[2])  # as Text, since rich would read an IPv6 address as markup


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
