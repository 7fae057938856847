"""Replays as one HTML page that runs no script and loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape

from baton.bench.goodput import Outcome, Summary
from baton.bench.plot import COLOURS, Points, plot
from baton.bench.replay import Replay
from baton.bench.report import replay_notes, replay_rows
from baton.core.slo import Slo

_RATE_BINS = 40
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Baton trace replay</title>
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 1040px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 1.5em }
figure { margin: 0 } figcaption { font-weight: 600 } text { font-size: 11px; fill: currentColor }
table { border-collapse: collapse; margin: 1.5em 0; font-variant-numeric: tabular-nums }
td, th { padding: .15em .8em; text-align: right; border-bottom: 1px solid #8884 } tr > :first-child { text-align: left }
</style><h1>Baton trace replay</h1>"""


def page(replays: Sequence[Replay], summaries: Sequence[Summary], slo: Slo, settings: str) -> str:
    legend = [
        f'<p><span style="color: {COLOURS[number % len(COLOURS)]}">●</span> {escape(replay.url)} '
        f"({escape(replay.model)}): <b>{summary.within_slo_share:.1%}</b> within the SLO, a goodput of "
        f"<b>{summary.goodput_requests_per_s:.2f}</b> requests a second</p>"
        for number, (replay, summary) in enumerate(zip(replays, summaries, strict=True))
    ]
    rows = [_row("th", ["", *(replay.url for replay in replays)]), *(_row("td", row) for row in replay_rows(summaries))]
    notes = [f"<p>{escape(note)}</p>" for note in (settings, *replay_notes(replays))]
    plots = _plots([[outcome for outcome in replay.outcomes if outcome.failure is None] for replay in replays], slo)
    return "\n".join([_HEAD, *notes, *legend, "<main>", *plots, "</main><table>", *rows, "</table></html>"])


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _plots(runs: Sequence[Sequence[Outcome]], slo: Slo) -> list[str]:
    arrivals = [[(outcome.arrival_s, outcome.first_token_s) for outcome in run] for run in runs]
    first_tokens = [_ranked(outcome.first_token_s for outcome in run) for run in runs]
    gaps = [_ranked(1000 * outcome.p99_gap_s for outcome in run) for run in runs]
    share = "% of completed requests"
    return [
        plot("Time to first token, by arrival", "arrival, s", "seconds", arrivals, joined=False, y_limit=slo.ttft_s),
        plot("Output of completed requests", "time, s", "tokens/s", [_rates(run) for run in runs], joined=True),
        plot("Time to first token", share, "seconds", first_tokens, joined=True, y_limit=slo.ttft_s),
        plot("Each request's 99th-percentile gap", share, "ms", gaps, joined=True, y_limit=1000 * slo.itl_s),
    ]


def _ranked(values: Iterable[float]) -> Points:
    ordered = sorted(values)
    return [(100 * rank / len(ordered), value) for rank, value in enumerate(ordered, 1)]


def _rates(outcomes: Sequence[Outcome]) -> Points:
    if not outcomes:
        return []
    bin_s = max(outcome.end_s for outcome in outcomes) / _RATE_BINS
    tokens = [0.0] * _RATE_BINS
    for outcome in outcomes:
        for time_s in outcome.token_times_s:  # an event may carry several tokens
            tokens[min(int(time_s / bin_s), _RATE_BINS - 1)] += outcome.output_tokens / len(outcome.token_times_s)
    return [((number + 0.5) * bin_s, count / bin_s) for number, count in enumerate(tokens)]
