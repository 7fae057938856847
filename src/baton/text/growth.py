"""Predicts the output length of Jinja filters and string methods whose arguments can greatly expand their input."""

import re
from collections.abc import Callable, Iterable
from typing import Any

_FORMAT_SPEC = re.compile(r"%(?:\(\w*\))?([-+ #\d.*]+)|\{[^{}:]*:([^{}]*\{?)")


def _padded(_: Any, width: int = 0) -> int:
    return width


def _replaced(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    text = str(text)
    found = text.count(str(old))
    return len(text) + (found if count is None or count < 0 else min(found, count)) * (len(str(new)) - len(str(old)))


def _indented(text: Any, width: int | str = 4, first: bool = False, blank: bool = False) -> int:
    return (len(str(text).splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _joined(items: list[Any], d: Any = "", attribute: Any = None) -> int:
    return (len(items) - 1) * len(str(d))


def formatted(pattern: Any, values: Iterable[Any]) -> int:
    """The sum of the widths. If the pattern takes a width from its values, any number among them may be one."""
    specs = " ".join(percent or braces for percent, braces in _FORMAT_SPEC.findall(str(pattern)))
    if "*" in specs or "{" in specs:
        specs += " ".join(f" {value}" for value in values if isinstance(value, int) or str(value).isdigit())
    return sum(map(int, re.findall(r"\d+", specs)))


def _formatted_by_filter(pattern: Any, /, *values: Any, **named: Any) -> int:
    return formatted(pattern, values)


# Each takes the operation's own arguments, under the same names.
FILTERS: dict[str, Callable[..., int]] = {
    "center": _padded,
    "format": _formatted_by_filter,
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
}
STRING_METHODS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["center", "ljust", "rjust", "zfill"], lambda _, width, fill=" ": width),
    "expandtabs": lambda text, tabsize=8: text.count("\t") * tabsize,
    "join": lambda separator, items: _joined(items, separator),
    "replace": _replaced,
}
