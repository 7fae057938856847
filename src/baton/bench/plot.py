"""Plots as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

Points = Sequence[tuple[float, float]]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart by colour-blind readers
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 460, 12, 230
_MAX_POINTS = 2000


def plot(
    title: str, x_label: str, y_label: str, series: Sequence[Points], *, joined: bool, y_limit: float = math.inf
) -> str:
    """Both axes start at zero. A finite `y_limit` is drawn as a dashed line, unless it is far above the points."""
    highest = max((y for points in series for _, y in points), default=0)
    shows_limit = y_limit <= 4 * highest
    x_ticks = _ticks(max((x for points in series for x, _ in points), default=0))
    y_ticks = _ticks(max(highest, y_limit if shows_limit else 0))

    def across(x: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1]:.1f}"

    def up(y: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * y / y_ticks[-1]:.1f}"

    parts = [f'<text x="{across(x)}" y="{_BOTTOM + 16}" text-anchor="middle">{x:,g}</text>' for x in x_ticks]
    for y in y_ticks:
        parts.append(f'<path d="M{_LEFT} {up(y)}H{_RIGHT}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{up(y)}" dy="4" text-anchor="end">{y:,g}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 34}" text-anchor="middle">{escape(x_label)}</text>')
    parts.append(f'<text transform="rotate(-90)" x="-120" y="12" text-anchor="middle">{escape(y_label)}</text>')
    if shows_limit:
        parts.append(f'<path d="M{_LEFT} {up(y_limit)}H{_RIGHT}" stroke="currentColor" stroke-dasharray="5 4"/>')
        parts.append(f'<text x="{_RIGHT + 4}" y="{up(y_limit)}" dy="4">SLO</text>')
    for number, points in enumerate(series):
        places = [f"{across(x)} {up(y)}" for x, y in _thinned(points)]
        path = "".join(f"{'L' if joined and at else 'M'}{place}h0" for at, place in enumerate(places))
        stroke = f'stroke="{COLOURS[number % len(COLOURS)]}" stroke-width="{2 if joined else 5}"'
        parts.append(f'<path d="{path}" fill="none" {stroke} stroke-linecap="round" opacity=".8"/>')
    svg = f'<svg viewBox="0 0 490 270" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"


def _thinned(points: Points) -> Points:
    """Evenly spaced, and with the last, which in a sorted series is the worst."""
    return points[:: -math.ceil(len(points) / _MAX_POINTS) or 1][::-1]


def _ticks(highest: float) -> list[float]:
    highest = highest if highest > 0 else 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= highest)
    return [step * number for number in range(math.ceil(highest / step) + 1)]
