"""Trace files give the same requests however they were saved, or a message with the line and the cause."""

import json
import math

import pytest

from baton.bench.trace import load_trace, prompt_token_ids
from baton.errors import SetupError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CLEAN = HEADER + "2023-11-16 23:59:58.5000000,374,44\n2023-11-17 00:00:01.2500000,1313,9\n"


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (path := tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_trace(path, **options)

    return load


def at(*times):
    return HEADER + "".join(f'"{time}",{lengths}\n' for time, lengths in zip(times, ("374,44", "1313,9"), strict=True))


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def shared(one, other):
    return next(place for place, token in enumerate(one) if token != other[place])


SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1313", "1.313"),
    "title and blank rows": "Requests, by time\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "names": CLEAN.replace(HEADER, '"Time Stamp", "context_tokens", "GENERATED TOKENS"\n'),
    "numbers": CLEAN.replace("1313", '"1,313"').replace("374", "374.0"),
    "unsorted and joined": HEADER + CLEAN.splitlines()[2] + "\n" + HEADER + CLEAN.splitlines()[1],
    "zones": at("2023-11-16T23:59:58.5Z", "2023-11-17T01:00:01.25+01:00"),
    "us dates": at("11/16/2023 11:59:58.5 PM", "11/17/2023 12:00:01.25 am"),
    "european dates": at("16.11.23 23:59:58,5", "17.11.23 0:00:01,25"),
    "month names": at("Thu, 16 Nov 2023 23:59:58.5 GMT", "November 16th, 2023 19:00:01.25 -0500"),
    "either order on one day": at("01/02/2024 10:00:00", "01/02/2024 10:00:02.75"),
    "seconds": at("1,5", "4,250"),
    "unix milliseconds": at(1700000000000, 1700000002750),
    "named unit": at(0, 2750).replace("TIMESTAMP", "Time (ms)"),
    "unix seconds under mooncake's names": "timestamp,input_length,output_length\n1.7e9,374,44\n1700000002.75,1313,9",
    "mooncake": jsonl(
        {"timestamp": 1000, "input_length": 374, "output_length": 44},
        {"Output_Length": "9", "Input_Length": 1313.0, "Timestamp": 3750, "note": None},
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_same_requests(load, name):
    requests = load(SPELLINGS[name])
    assert [(r.arrival_s, r.prompt_tokens, r.output_tokens) for r in requests] == [(0, 374, 44), (2.75, 1313, 9)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: no header"),
        ("title\n" + HEADER, "line 2: there is no request"),
        (CLEAN + "\n2023-11-17 00:00:02,many,1", "line 5: ContextTokens is 'many'"),
        (CLEAN.replace("44", "-1"), "line 2: GeneratedTokens is '-1'"),
        (CLEAN.replace("1313", "1,313"), "line 3: the header has 3 fields and this row has 4"),
        (CLEAN.replace("374", '"374'), "line 2: this is not CSV"),
        (CLEAN.replace("374", "374.000"), "line 2: .* thousands or decimals"),
        (CLEAN.encode() + b"\xe9", "line 4: this is not UTF-8"),
        (at("01/02/2024 23:00", "02/02/2024 01:00"), "line 3: .* the day or the month may come first"),
        (at("15:46.7", "15:51.0"), "line 2: .* not a date"),
        (at("0", "2,750"), "line 3: .* thousands or decimals"),
        (at(45246.76, 45246.77), "line 2: .* a spreadsheet's date"),
        (at(0, "nan"), "line 3: TIMESTAMP is 'nan'"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2: .* one whole JSON object"),
        (jsonl({"prompt": "a", "timestamp": 1}, {"prompt": "b"}), "line 2: timestamp is missing"),
        (jsonl({"prompt": [1, 2]}), "line 1: .* as text"),
        (jsonl({"input_length": 5}), "line 1: there is neither a prompt nor both lengths"),
        ("title\n" + CLEAN.replace("GeneratedTokens", "Made"), "line 2: .* no column for the answer's length"),
        (json.dumps([{"prompt": "a"}], indent=2), "line 1: .* a JSON array"),
        (json.dumps([{"prompt": "a"}]), "line 1: .* a JSON array"),
        (jsonl({"input_length": 1.313, "output_length": 1}), "line 1: input_length is 1.313: give a whole number"),
        (jsonl({"input_length": 5, "output_length": True}), "line 1: output_length is True"),
        (jsonl({"input_length": 5, "output_length": -1}), "line 1: output_length is -1"),
        (jsonl({"input_length": 32, "output_length": 1, "hash_ids": [0, 1]}), "line 1: .* one for each 512"),
    ],
)
def test_doubtful_files_are_refused_by_line_and_cause(load, content, message):
    with pytest.raises(SetupError, match=message):
        load(content)


def test_the_rate_stretches_the_pattern_of_the_requests_taken(load):
    content = HEADER + "0,100,10\n1,3,1\n4,100,10\n400,1,1\n"
    requests = load(content, count=3, scale_lengths=0.1, request_rate=2)
    assert [(r.arrival_s, r.prompt_tokens, r.output_tokens) for r in requests] == [(0, 10, 1), (0.25, 1, 1), (1, 10, 1)]
    assert {request.arrival_s for request in load(content, request_rate=math.inf)} == {0}


def test_prompts_without_times_come_at_once_or_at_the_rate(load):
    content = jsonl({"prompt": "a\u2028b"}, {"prompt": "c", "max_tokens": 7}, {"prompt": "d"})
    assert [(r.arrival_s, r.text, r.output_tokens) for r in load(content)][:2] == [(0, "a\u2028b", 128), (0, "c", 7)]
    first, second, third = (request.arrival_s for request in load(content, request_rate=4))
    assert 0 == first < second < third == 0.5


@pytest.mark.parametrize(("scale", "shared_tokens"), [(1, 1024), (0.125, 128), (0.01, 11)])
def test_equal_blocks_give_equal_prefixes(load, scale, shared_tokens):
    blocks = ([0, 1, 2], [0, 1, 3], [4, 5, 6], [], [])
    content = jsonl(*({"input_length": 1400, "output_length": 1, "hash_ids": ids} for ids in blocks))
    requests = load(content, scale_lengths=scale)
    prompts = [prompt_token_ids(request, 1) for request in requests]
    assert {len(prompt) for prompt in prompts} == {round(1400 * scale)}
    assert [shared(*prompts[at : at + 2]) for at in range(4)] == [shared_tokens, 0, 0, 0]
    assert prompts[0] == prompt_token_ids(requests[0], 1)
    assert not shared(prompts[0], prompt_token_ids(requests[0], 2))
