"""Trace files give the same requests however they were saved, or a message with the line and the cause."""

import gzip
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
    "burstgpt": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "19440110.0,,4,GPT-4,374,44,418,API log\n19440112.75,a,3,ChatGPT,1313,9,1322,Conversation log\n",
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,374,44\n2.75,1313,9\n",
    "splitwise": "request_id,arrival_timestamp,batch_size,prompt_size,token_size\n0,1,1,374,44\n1,3.75,1,1313,9\n",
    "llmservingsim": "input_toks\toutput_toks\tarrival_time_ns\n374\t44\t1000\n1313\t9\t2750001000\n",
    "bailian": jsonl(
        {"chat_id": 0, "parent_chat_id": -1, "timestamp": 1.0, "input_length": 374, "output_length": 44},
        {"chat_id": 1, "parent_chat_id": 0, "timestamp": 3.75, "input_length": 1313, "output_length": 9},
    ),
    "a json array": json.dumps(
        [{"time": 0, "prompt_len": 374, "output_len": 44}, {"time": 2.75, "prompt_len": 1313, "output_len": 9}],
        indent=2,
    )
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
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
        (json.dumps([{"prompt": "a"}, {"prompt": 5}]), "entry 2: prompt is 5"),
        (json.dumps([{"prompt": "a"}])[:-1], "starts a JSON array, and is not one"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (jsonl({"url": "/v1/embeddings", "body": {"input": "a"}}), "line 1: this asks for embeddings"),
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


def test_bailians_ids_stand_for_16_tokens(load):
    rows = [{"parent_chat_id": -1, "input_length": 40, "output_length": 1, "hash_ids": [0, 1, last]} for last in (2, 3)]
    assert shared(*(prompt_token_ids(request, 1) for request in load(jsonl(*rows)))) == 32


def test_a_gzip_file_is_unpacked(load, tmp_path):
    (path := tmp_path / "trace.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert load_trace(path) == load(CLEAN)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SetupError, match="cannot unpack"):
        load_trace(path)


def test_sharegpt_gives_each_conversations_first_exchange(load):
    def talk(*turns):
        return {"id": "a_0", "conversations": [{"from": who, "value": text} for who, text in turns]}

    talks = [
        talk(("human", "Why?"), ("gpt", "x" * 40), ("human", "And?"), ("gpt", "y")),
        talk(),
        talk(("gpt", "the end of an earlier part"), ("human", "How?"), ("gpt", "x" * 8)),
        talk(("gpt", "alone")),
        talk(("human", "Who?")),
    ]
    assert [(r.text, r.output_tokens) for r in load(json.dumps(talks, indent=2))] == [
        ("Why?", 10),
        ("How?", 2),
        ("Who?", 128),
    ]


def test_chats_and_batch_files_give_their_text_and_limit(load):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    content = jsonl(
        {"messages": messages, "output_length": 3},
        {"messages": [*messages, {"role": "assistant", "content": "x" * 16}]},
        {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": messages, "max_completion_tokens": 5}},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "Be brief.\n\nHi", "max_tokens": 6}},
        {"custom_id": "c", "url": "/v1/responses", "body": {"input": "Be brief.\n\nHi", "max_output_tokens": 7}},
    )
    assert [(r.text, r.output_tokens) for r in load(content)] == [("Be brief.\n\nHi", tokens) for tokens in range(3, 8)]
