"""Finding the columns of a trace in a CSV or JSONL file."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.bench import trace_cells
from baton.bench.trace_cells import Column, LineError
from baton.errors import SetupError
from baton.runtime.garbage import collection_paused

_MAX_FILE_BYTES = 1 << 31
_MAX_TITLE_LINES = 50
_TEXT_ANSWER_TOKENS = 128
_NAMES = {
    "time": f"(timestamp|time|datetime|arrival|arrivaltime|arrivedat)({'|'.join(trace_cells.SECONDS_PER_UNIT)}|utc)?",
    "prompt": "contexttokens|inputlength|inputtokens|prompttokens|promptlen|requesttokens",
    "output": "generatedtokens|outputlength|outputtokens|completiontokens|outputlen|responsetokens|maxtokens",
    "blocks": "hashids",
    "text": "prompt|text",
}
_OTHER_LENGTH = {
    "prompt": "the answer's length; name one GeneratedTokens or output_length",
    "output": "the prompt's length; name one ContextTokens or input_length",
}
_EXAMPLES = "TIMESTAMP, ContextTokens and GeneratedTokens; timestamp, input_length and output_length; or prompt"


class TraceFile(NamedTuple):
    """One entry for each request, in the file's order."""

    arrivals_s: list[float]
    prompt_tokens: list[int]
    output_tokens: list[int]
    block_ids: list[tuple[int, ...]]
    texts: list[str | None]


def read_trace_file(path: Path) -> TraceFile:
    try:
        with collection_paused():
            return _convert(_columns(_read_lines(path)))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; give --trace a CSV or JSONL file") from None
    except LineError as error:
        raise SetupError(f"{path}, {error}") from None


def _read_lines(path: Path) -> Iterator[str]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise SetupError(f"{path} is over {_MAX_FILE_BYTES >> 30} GiB; give --trace a part of it")
    data = path.read_bytes()
    try:
        data.decode(encoding := json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LineError(line, "this is not UTF-8 text; save the file as CSV or JSONL in UTF-8") from None
    return io.TextIOWrapper(io.BytesIO(data), encoding)


def _columns(lines: Iterator[str]) -> dict[str, Column]:
    """Lines above the header or the first JSON object are a title, and are skipped."""
    no_header = LineError(1, f"no header or JSON object names the columns; name them {_EXAMPLES}")
    for number, line in enumerate(islice(lines, _MAX_TITLE_LINES), 1):
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise LineError(number, "this starts a JSON array; write one object on each line, as `jq -c '.[]'` does")
        if line.lstrip().startswith("{") or (line.rstrip().endswith("}") and '":' in line):
            return _json_columns(chain([line], lines), number)
        for separator in ",;\t| ":
            names = next(csv.reader([line[:10_000].strip("\n")], delimiter=separator, skipinitialspace=True), [])
            roles = set(map(_role, names))
            if {"prompt", "output"} <= roles or ("text" in roles and roles & {"time", "output"}):
                return _csv_columns(lines, separator, names, number)
            for role in _OTHER_LENGTH.keys() & roles:
                no_header = LineError(number, f"this header has no column for {_OTHER_LENGTH[role]}")
    raise no_header


def _csv_columns(lines: Iterable[str], separator: str, names: list[str], header_line: int) -> dict[str, Column]:
    numbers: list[int] = []
    places = _places(names, header_line)
    columns = {role: Column(names[place].strip(), [], numbers) for role, place in places.items()}
    keepers = [(columns[role].cells.append, place) for role, place in places.items()]
    fewest, most = max(places.values()) + 1, len(names)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line  # the last of the row before
    try:
        for row in rows:
            if "".join(row).strip() and row != names:  # joined files repeat their header
                if len(row) != most and (len(row) < fewest or "".join(row[most:]).strip()):
                    cause = f"the header has {most} fields and this row has {len(row)}"
                    raise LineError(line + 1, f"{cause}; mend the row, and quote any value that holds {separator!r}")
                numbers.append(line + 1)
                for keep, place in keepers:
                    keep(row[place])
            line = header_line + rows.line_num
    except csv.Error as error:
        raise LineError(line + 1, f"this is not CSV ({error}); check its quotes") from None
    if not numbers:
        raise LineError(header_line, "there is no request below the header; add some")
    return columns


def _json_columns(lines: Iterable[str], first_line: int) -> dict[str, Column]:
    numbers: list[int] = []
    columns: dict[str, Column] = {}
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    names: list[str] | None = None
    keepers: list[tuple[Callable[[Any], None], str | None]] = []
    for number, line in enumerate(lines, first_line):
        if line.isspace():
            continue
        try:
            record = decode(line.lstrip("\ufeff"))  # joined files repeat their byte-order mark
        except (msgspec.DecodeError, RecursionError) as error:
            raise LineError(number, f"{error}; write one whole JSON object on each line") from None
        if list(record) != names:
            names = list(record)
            keys = {role: names[place] for role, place in _places(names, number).items()}
            for role in keys.keys() - columns.keys():
                columns[role] = Column(keys[role], [None] * len(numbers), numbers)
            keepers = [(column.cells.append, keys.get(role)) for role, column in columns.items()]
        numbers.append(number)
        for keep, key in keepers:
            keep(None if key is None else record[key])
    if "text" not in columns and not {"prompt", "output"} <= columns.keys():
        raise LineError(first_line, f"there is neither a prompt nor both lengths; name the fields {_EXAMPLES}")
    return columns


def _places(names: list[str], line: int) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, name in enumerate(names):
        if (role := _role(name)) and places.setdefault(role, place) != place:
            raise LineError(line, f"{names[places[role]]!r} and {name!r} name the same thing; rename one")
    return places


@lru_cache(1024)
def _role(name: str) -> str | None:
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, _plain(name))), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower().replace("µ", "u"))


def _convert(columns: dict[str, Column]) -> TraceFile:
    rows = len(next(iter(columns.values())).cells)
    arrivals_s = _arrivals_s(columns) if "time" in columns else [0.0] * rows
    if "text" in columns:
        output = columns.get("output")
        answers = trace_cells.lengths(output, _TEXT_ANSWER_TOKENS) if output else [_TEXT_ANSWER_TOKENS] * rows
        return TraceFile(arrivals_s, [0] * rows, answers, [()] * rows, [*trace_cells.texts(columns["text"])])
    prompts, answers = trace_cells.lengths(columns["prompt"]), trace_cells.lengths(columns["output"])
    blocks = columns.get("blocks")
    block_ids: list[tuple[int, ...]] = trace_cells.block_ids(blocks, prompts) if blocks else [()] * rows
    return TraceFile(arrivals_s, prompts, answers, block_ids, [None] * rows)


def _arrivals_s(columns: dict[str, Column]) -> list[float]:
    """The column's name may end in its unit. Mooncake's format names none, and means milliseconds."""
    name = _plain(columns["time"].name)
    match = re.fullmatch(_NAMES["time"], name)
    named_unit = match[2] if match and match[2] in trace_cells.SECONDS_PER_UNIT else None
    is_mooncake = name == "timestamp" and any(_plain(column.name) == "inputlength" for column in columns.values())
    return trace_cells.times_s(columns["time"], named_unit, "ms" if is_mooncake else "s")
