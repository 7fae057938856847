"""A trace gives the same requests however it was saved, or an error that names the line."""

import json

import pytest

from baton.bench.goodput import Outcome, Slo, summarise
from baton.bench.trace import load_trace, prompt_token_ids
from baton.errors import SetupError

CLEAN = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.50,374,44
2023-11-16 18:15:50.75,1396,109
"""
HEADER, FIRST, SECOND = CLEAN.splitlines()
SPELLINGS = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "a byte-order mark and CRLF": CLEAN.lower().replace("\n", "\r\n").encode("utf-8-sig"),
    "a title and blank rows": f"Our traffic, in November\n\n{HEADER}\n,,\n{FIRST}\n\n{SECOND}".encode(),
    "unsorted": f"{HEADER}\n{SECOND}\n{FIRST}\n".encode(),
    "grouped thousands": CLEAN.replace("1396", '"1,396"').encode(),
    "month first": CLEAN.replace("2023-11-16 18", "11/16/2023 6")
    .replace(".50", ".50 PM")
    .replace("75", "75 PM")
    .encode(),
    "named month": CLEAN.replace("2023-11-16", "16 Nov 2023").encode(),
    "JSONL": b'{"timestamp": 0, "input_length": 374, "output_length": 44}\n'
    b'{"timestamp": 4250, "input_length": 1396, "output_length": 109}',
}


def load(tmp_path, content, **options):
    (path := tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_trace(path, **options)


def shapes(requests):
    return [(request.arrival_s, request.prompt_tokens, request.output_tokens) for request in requests]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_requests(tmp_path, name):
    assert shapes(load(tmp_path, SPELLINGS[name])) == [(0, 374, 44), (4.25, 1396, 109)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: no header"),
        (HEADER, "line 1: there is no request"),
        (CLEAN.replace("1396", "many"), "line 3: ContextTokens is 'many'"),
        (CLEAN.replace(",44", ""), "line 2: the header has 3 fields and this row has 2"),
        (CLEAN.replace("18:15:50", "25:15:50"), "line 3: TIMESTAMP .* no such time of day"),
        (f"{HEADER}\n01/02/2023 10:00,1,1\n02/02/2023 10:00,1,1", "line 3: .* the day or the month may come first"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2: .* one whole JSON object"),
    ],
)
def test_an_error_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(SetupError, match=message):
        load(tmp_path, content)


def test_count_scale_and_rate(tmp_path):
    assert shapes(load(tmp_path, CLEAN, count=1)) == [(0, 374, 44)]
    assert shapes(load(tmp_path, CLEAN, scale_lengths=0.5, request_rate=2)) == [(0, 187, 22), (0.5, 698, 54)]


def test_shared_blocks_stay_shared_when_scaled_and_only_within_a_run(tmp_path):
    rows = [{"timestamp": 0, "input_length": 1000, "output_length": 1, "hash_ids": [7, own]} for own in (1, 2)]
    first, second = load(tmp_path, "\n".join(map(json.dumps, rows)), scale_lengths=0.25)
    one, other, later = prompt_token_ids(first, 0), prompt_token_ids(second, 0), prompt_token_ids(first, 1)
    assert len(one) == 250 and one[:128] == other[:128]
    assert one[128] != other[128] and one[0] != later[0]


def test_goodput_counts_failures_and_pauses_as_misses():
    outcomes = [
        Outcome(0, 10, 3, [0.5, 0.55, 0.6]),
        Outcome(0, 10, 2, [3.0, 3.05]),
        Outcome(1, 10, 3, [1.5, 1.55, 4.0]),
        Outcome(1, 10, 0, [], "refused", 1.1),
    ]
    summary = summarise(outcomes, Slo.parse("ttft=2s,itl=100ms"))
    assert summary.misses == {"over the ttft limit": 1, "over the itl limit": 1, "refused": 1}
    assert (summary.goodput_requests_per_s, summary.within_slo_share, summary.output_tokens_per_s) == (0.25, 0.25, 2)
