"""The values in a trace's columns, however they are spelled. A value that could mean two things is refused."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

SECONDS_PER_UNIT = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}
MAX_TOKENS = 10_000_000
BLOCK_TOKENS = 512  # what one of Mooncake's hash ids stands for

_MAX_TIME = 1e20
_LEAST_UNIX_TIMES = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e9}
_SPREADSHEET_DAYS = (40_000, 55_000)  # the years 2009 to 2050
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_CLOCK = re.compile(
    r"(?P<date>.*?)[\sT_,]*(?<![\d:])(?P<hour>\d\d?):(?P<minute>\d\d)(:(?P<second>\d\d([.,]\d+)?))?"
    r"\s*((?P<half>[AP])\.?M\.?)?\s*(Z|UTC|GMT)?\s*((?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_PLAIN_DATES = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d")
_DAY_FIRST, _MONTH_FIRST = ("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y")
_ISO = "write it as 2023-11-16 18:15:46.68"

Value = TypeVar("Value")


class LineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Column(NamedTuple):
    name: str
    cells: list[Any]
    lines: list[int]

    def read(self, parse: Callable[[Any], Value], plain_type: Any = None) -> list[Value]:
        """A column whose cells all have `plain_type` needs no parsing, which is most of the time that a load takes."""
        if plain_type is not None:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(self.cells, list[plain_type])
        values: list[Value] = []
        try:
            for cell in self.cells:
                values.append(parse(cell))
        except ValueError as error:
            raise self.error(len(values), str(error)) from None
        return values

    def error(self, row: int, cause: str) -> LineError:
        shown = "missing" if self.cells[row] in (None, "") else f"{self.cells[row]!r:.60}"
        return LineError(self.lines[row], f"{self.name} is {shown}: {cause}")


def lengths(column: Column, default: int | None = None) -> list[int]:
    def length(cell: Any) -> int:
        if default and cell in (None, ""):
            return default
        return _spelled_length(cell) if isinstance(cell, str) else _whole_tokens(_number(cell))

    return column.read(length, Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)])


def texts(column: Column) -> list[str]:
    def text(cell: Any) -> str:
        if not isinstance(cell, str) or not cell:
            raise ValueError("give the prompt as text")
        return cell

    return column.read(text)


def block_ids(column: Column, prompt_tokens: list[int], block_tokens: int) -> list[tuple[int, ...]]:
    def ids(cell: Any) -> tuple[int, ...]:
        words = re.findall(r"[^][\s,;'\"]+", "" if cell is None else str(cell))
        try:
            return tuple(int(word.removesuffix(".0")) for word in words)
        except ValueError:
            raise ValueError("give a list of whole numbers") from None

    values = column.read(ids, tuple[int, ...])
    for row, tokens in enumerate(prompt_tokens):
        # Some traces hash smaller blocks. Read as Mooncake's, their prompts would share far too much.
        if (len(values[row]) - 1) * block_tokens > tokens:
            raise column.error(row, f"these are too many for {tokens} tokens; give one for each {block_tokens}")
    return values


def times_s(column: Column, named_unit: str | None, usual_unit: str) -> list[float]:
    """From any origin. The first cell says whether they are numbers or dates."""
    if not math.isnan(_number(column.cells[0])):
        values = _numbers(column)
        low, unit_s = min(values), SECONDS_PER_UNIT[named_unit or _unit_by_size(column, values, usual_unit)]
        return [(value - low) * unit_s for value in values]
    if not re.search(r"\d", str(column.cells[0])):
        raise column.error(0, "give a number, or a date with a time of day")
    return _dates_s(column)


@lru_cache(1 << 16)
def _spelled_length(text: str) -> int:
    if not (grouped := _GROUPED.fullmatch(text.strip())):
        return _whole_tokens(_number(text))
    if grouped[0].partition(".")[2] == "000":
        raise ValueError("the point may mark thousands or decimals; leave it out")
    return _whole_tokens(float(grouped[0].replace(grouped[1], "")))


def _whole_tokens(value: float) -> int:
    if not 0 <= value <= MAX_TOKENS or value % 1:
        raise ValueError(f"give a whole number of tokens, up to {MAX_TOKENS:,}")
    return int(value)


def _number(cell: Any) -> float:
    """NaN if it is none. Of a point and a comma, the later marks the decimals, and one that is repeated never does."""
    text = str(cell)
    try:
        return float(text)
    except ValueError:
        text = re.sub(r"['\u2019\s]", "", text)
    for group, decimal in (".,", ",."):
        if re.fullmatch(rf"-?(\d+|\d{{1,3}}([{group}]\d{{3}})+)([{decimal}]\d+)?([eE][+-]?\d+)?", text):
            return float(text.replace(group, "").replace(decimal, "."))
    return math.nan


def _numbers(column: Column) -> list[float]:
    def finite(cell: Any) -> float:
        if not abs(value := _number(cell)) < _MAX_TIME:
            raise ValueError("give a number, as on the first row")
        return value

    values = column.read(finite, Annotated[float, msgspec.Meta(gt=-_MAX_TIME, lt=_MAX_TIME)])
    commas = [row for row, cell in enumerate(column.cells) if isinstance(cell, str) and "," in cell]
    doubtful = [row for row in commas if re.fullmatch(r"[1-9]\d{0,2},\d{3}", column.cells[row].strip())]
    if doubtful and not any(re.fullmatch(r"0,\d+|\d+,(\d\d?|\d{4,})", column.cells[row].strip()) for row in commas):
        raise column.error(doubtful[0], "the comma may mark thousands or decimals; write 1234 or 1.234")
    return values


def _unit_by_size(column: Column, values: list[float], usual_unit: str) -> str:
    low, high = min(values), max(values)
    if usual_unit == "s" and _SPREADSHEET_DAYS[0] < low <= high < min(low + 366, _SPREADSHEET_DAYS[1]):
        raise column.error(0, "this may be a spreadsheet's date; name the column timestamp_days or timestamp_s")
    return next((unit for unit, least in _LEAST_UNIX_TIMES.items() if low > least), usual_unit)


def _dates_s(column: Column) -> list[float]:
    with suppress(ValueError, TypeError):  # the usual spelling, quickly
        first = datetime.fromisoformat(column.cells[0])
        return [(moment - first).total_seconds() for moment in map(datetime.fromisoformat, column.cells)]
    readings, errors = [], []
    for order in (_DAY_FIRST, _MONTH_FIRST):
        try:
            micros = column.read(partial(_moment_us, order))
            readings.append([(value - micros[0]) / 1e6 for value in micros])
        except LineError as error:
            errors.append(error)
        if readings and not any(re.match(r"\W*\d\d?\W+\d\d?\W", cell) for cell in column.cells):
            break  # no date depends on the order
    if not readings:
        raise max(errors, key=lambda error: error.line)
    for row, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if one != other:
            raise column.error(row, f"the day or the month may come first; {_ISO}")
    return readings[0]


def _moment_us(order: tuple[str, ...], cell: Any) -> int:
    clock = _CLOCK.fullmatch(str(cell).strip().upper()[:100])
    if not clock or not clock["date"]:
        raise ValueError(f"this is not a date with a time of day; {_ISO}")
    hour, minute, second = int(clock["hour"]), int(clock["minute"]), float((clock["second"] or "0").replace(",", "."))
    if hour > (12 if clock["half"] else 23) or minute > 59 or second >= 61:
        raise ValueError(f"there is no such time of day; {_ISO}")
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "P" else 0)
    if clock["sign"]:
        minute -= int(clock["sign"] + "1") * (60 * int(clock["zone_hours"]) + int(clock["zone_minutes"] or 0))
    return (_midnight_s(clock["date"], order) + 3600 * hour + 60 * minute) * 10**6 + round(second * 1e6)


@lru_cache(1024)
def _midnight_s(date: str, order: tuple[str, ...]) -> int:
    date = re.sub(r"^(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=\d)(ST|ND|RD|TH)\b|\bAT$", "", date)
    for pattern in (*_PLAIN_DATES, *order):
        with suppress(ValueError):
            return int(datetime.strptime(" ".join(re.findall(r"\w+", date)), pattern).replace(tzinfo=UTC).timestamp())
    raise ValueError(f"this is no date, or is not in the order of those above; {_ISO}")
