"""Finding the columns of a trace in a CSV, JSONL or JSON file."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.bench import trace_cells
from baton.bench.trace_cells import Column, LineError
from baton.bench.trace_chats import flattened
from baton.errors import SetupError
from baton.runtime.garbage import collection_paused

_MAX_FILE_BYTES = 1 << 31
_MAX_TITLE_LINES = 50
_PEEKED_CHARS = 1024
_TEXT_ANSWER_TOKENS = 128
_BAILIAN_BLOCK_TOKENS = 16
_UNITS = "|".join(trace_cells.SECONDS_PER_UNIT)
_NAMES = {
    "time": f"(timestamp|time|datetime|arrival|arrivaltime|arrivaltimestamp|arrivedat)({_UNITS}|utc)?",
    "prompt": "contexttokens|inputlength|inputtokens|prompttokens|promptlen|requesttokens"
    "|numprefilltokens|promptsize|inputtoks",
    "output": "generatedtokens|outputlength|outputtokens|completiontokens|outputlen|responsetokens|maxtokens"
    "|numdecodetokens|tokensize|outputtoks",
    "recorded": "recordedanswertokens",
    "parent": "parentchatid",  # only Qwen-Bailian has it
    "blocks": "hashids",
    "text": "prompt|text",
}
_OTHER_LENGTH = {
    "prompt": "the answer's length; name one GeneratedTokens or output_length",
    "output": "the prompt's length; name one ContextTokens or input_length",
}
_EXAMPLES = (
    "TIMESTAMP, ContextTokens and GeneratedTokens; timestamp, input_length and output_length; or prompt or messages"
)


class TraceFile(NamedTuple):
    """One entry for each request, in the file's order."""

    arrivals_s: list[float]
    prompt_tokens: list[int]
    output_tokens: list[int]
    block_ids: list[tuple[int, ...]]
    texts: list[str | None]
    block_tokens: int = trace_cells.BLOCK_TOKENS


def read_trace_file(path: Path) -> TraceFile:
    place = "line"
    try:
        with collection_paused():
            lines = _read_lines(path)
            start = lines.read(_PEEKED_CHARS)
            lines.seek(0)
            if start.startswith("version https://git-lfs"):
                raise SetupError(f"{path} is only a Git LFS pointer; fetch the trace with `git lfs pull`")
            if re.match(r"\s*\[\s*[{\]]", start):
                place = "entry"
                return _convert(_json_columns(_entries(path, lines.read())))
            return _convert(_columns(lines))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SetupError(f"cannot unpack {path}: {error}; download it again") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; give --trace a CSV or JSONL file") from None
    except LineError as error:
        raise SetupError(f"{path}, {place} {error.line}: {error}") from None


def _entries(path: Path, text: str) -> Iterator[tuple[int, msgspec.Raw]]:
    try:
        return enumerate(msgspec.json.decode(text, type=list[msgspec.Raw]), 1)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{path} starts a JSON array, and is not one ({error}); download it again") from None


def _read_lines(path: Path) -> io.TextIOWrapper:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise SetupError(f"{path} is over {_MAX_FILE_BYTES >> 30} GiB; give --trace a part of it")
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
        if line.lstrip().startswith("{") or (line.rstrip().endswith("}") and '":' in line):
            rest = enumerate(chain([line], lines), number)
            # Joined files repeat their byte-order mark.
            return _json_columns((place, text.lstrip("\ufeff")) for place, text in rest if not text.isspace())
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


def _json_columns(texts: Iterable[tuple[int, str | msgspec.Raw]]) -> dict[str, Column]:
    numbers: list[int] = []
    columns: dict[str, Column] = {}
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    names: list[str] | None = None
    keepers: list[tuple[Callable[[Any], None], str | None]] = []
    for number, text in texts:
        try:
            record = flattened(decode(text))
        except (msgspec.DecodeError, RecursionError) as error:
            raise LineError(number, f"{error}; write one whole JSON object on each line") from None
        except ValueError as error:
            raise LineError(number, str(error)) from None
        if record is None:
            continue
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
        cause = f"there is neither a prompt nor both lengths; name the fields {_EXAMPLES}"
        raise LineError(numbers[0] if numbers else 1, cause)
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
        output = columns.get("output") or columns.get("recorded")
        if output and "recorded" in columns:
            pairs = zip(output.cells, columns["recorded"].cells, strict=True)
            output = output._replace(cells=[recorded if given is None else given for given, recorded in pairs])
        answers = trace_cells.lengths(output, _TEXT_ANSWER_TOKENS) if output else [_TEXT_ANSWER_TOKENS] * rows
        return TraceFile(arrivals_s, [0] * rows, answers, [()] * rows, [*trace_cells.texts(columns["text"])])
    prompts, answers = trace_cells.lengths(columns["prompt"]), trace_cells.lengths(columns["output"])
    blocks = columns.get("blocks")
    block_tokens = _BAILIAN_BLOCK_TOKENS if "parent" in columns else trace_cells.BLOCK_TOKENS
    block_ids: list[tuple[int, ...]] = trace_cells.block_ids(blocks, prompts, block_tokens) if blocks else [()] * rows
    return TraceFile(arrivals_s, prompts, answers, block_ids, [None] * rows, block_tokens)


def _arrivals_s(columns: dict[str, Column]) -> list[float]:
    """The column's name may end in its unit. Mooncake's format names none, and means milliseconds."""
    name = _plain(columns["time"].name)
    match = re.fullmatch(_NAMES["time"], name)
    named_unit = match[2] if match and match[2] in trace_cells.SECONDS_PER_UNIT else None
    is_mooncake = name == "timestamp" and any(_plain(column.name) == "inputlength" for column in columns.values())
    return trace_cells.times_s(columns["time"], named_unit, "ms" if is_mooncake and "parent" not in columns else "s")
