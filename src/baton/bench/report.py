"""Measurements as tables for a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from baton.bench.goodput import Summary
from baton.bench.measure import Measurement
from baton.bench.replay import TOO_LONG, Replay
from baton.core.slo import Slo

_LATE_SEND_S = 0.05


def tables(measurements: Sequence[Measurement]) -> Group:
    return Group(_figures(measurements), _latencies(measurements))


def replay_tables(replays: Sequence[Replay], summaries: Sequence[Summary], slo: Slo) -> Group:
    table = _table([f"SLO {slo}"], [_short(replay.url) for replay in replays])
    for row in replay_rows(summaries):
        table.add_row(*map(Text, row))
    return Group(table, *map(Text, replay_notes(replays)))


def replay_rows(summaries: Sequence[Summary]) -> list[list[str]]:
    """A label, then a cell for each server."""
    columns = [_replay_figures(summary) for summary in summaries]
    labels = dict.fromkeys(label for column in columns for label in column)
    return [[label, *(column.get(label, "-") for column in columns)] for label in labels]


def replay_notes(replays: Sequence[Replay]) -> list[str]:
    notes = []
    for replay in replays:
        if replay.unfinished:
            notes.append(f"{replay.url}: interrupted. The figures leave out {replay.unfinished} unfinished requests.")
        if any(outcome.failure == TOO_LONG for outcome in replay.outcomes):
            notes.append(f"{replay.url}: requests did not fit. A lower --scale-lengths shortens them.")
        if replay.latest_send_s > _LATE_SEND_S:
            late = f"{_number(1000 * replay.latest_send_s)} ms"
            notes.append(f"{replay.url}: this client sent a request {late} late, which counts in its latency.")
    return notes


def _replay_figures(summary: Summary) -> dict[str, str]:
    figures = {
        "requests": f"{summary.requests:,}",
        "completed": f"{summary.completed:,}",
        "within the SLO": f"{summary.within_slo:,} ({summary.within_slo_share:.1%})",
        "duration, s": _number(summary.duration_s),
        "goodput, requests/s": _number(summary.goodput_requests_per_s),
        "requests/s": _number(summary.requests_per_s),
        "prompt tokens/s": _number(summary.prompt_tokens_per_s),
        "output tokens/s": _number(summary.output_tokens_per_s),
    }
    latencies = {"first token": summary.first_token_ms, "gap": summary.token_gap_ms, "answer": summary.end_to_end_ms}
    for name, percentiles in latencies.items():
        for rank in ("p50", "p90", "p99", "max"):
            figures[f"{name} {rank}, ms"] = _number(percentiles[rank]) if percentiles else "-"
    return figures | {f"missed: {cause}": f"{count:,}" for cause, count in summary.misses.items()}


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
