import csv
import datetime
from typing import NamedTuple


class TraceFile(NamedTuple):
    arrivals_s: list
    prompt_tokens: list
    output_tokens: list
    block_ids: list
    texts: list


def read_trace_file(path):
    """Azure's CSV."""
    rows = list(csv.reader(path.read_text().splitlines()))[1:]
    return TraceFile(
        [datetime.datetime.fromisoformat(r[0]).timestamp() for r in rows],
        [int(r[1]) for r in rows],
        [int(r[2]) for r in rows],
        [()] * len(rows),
        [None] * len(rows),
    )
