"""`baton batch`, and batches in `baton.Engine` that have a bad row."""

import json
import logging
import signal
import subprocess

import pytest
from openai.types.chat import ChatCompletion

import baton
from baton.api.batch.input_file import BatchInput
from tests.servers import BATON, wait_until

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_new_tokens": 4}


def row(name, url=CHAT, **body):
    body = {"messages": [{"role": "user", "content": f"Café {name}"}], "max_tokens": 4} | body if url == CHAT else body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False) + "\n"


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with baton.Engine(tiny_model, context_length=64, max_total_tokens=1024) as engine:
        yield engine


@pytest.fixture
def command(tiny_model, tmp_path):
    return [*BATON, "batch", tmp_path / "in", tmp_path / "out", "--model", tiny_model, "--max-total-tokens=1024"]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def test_each_row_gets_its_answer_or_its_own_error(command, engine, tmp_path):
    image = [{"type": "image_url", "image_url": {"url": "/etc/hostname"}}]
    rows = [
        row("chat", model="gpt-4o-mini", temperature=0, stream=True),
        '{"custom_id": "cut", "url"\n',
        row("too long", max_tokens=10**6),
        row("no route", "/flush_cache"),
        row("other model", model="gpt-5"),
        row("image", messages=[{"role": "user", "content": image}]),
        row("embedding", "/v1/embeddings", input="a"),
        row("response", "/v1/responses", input="a", max_output_tokens=16),
    ]
    (tmp_path / "in").write_bytes("".join(rows).encode() + row("latin").encode("latin-1"))
    done = run(*command)
    assert done.returncode == 3 and done.stderr.splitlines()[-1].startswith("9 of 9 rows"), done.stderr
    outcomes = [(each["custom_id"], (each["response"] or {}).get("status_code")) for each in results(tmp_path / "out")]
    assert outcomes == [
        *[("chat", 200), (None, None), ("too long", 400), ("no route", None), ("other model", 404), ("image", 400)],
        *[("embedding", 200), ("response", 200), ("latin", None)],
    ]
    first, cut, too_long, *_, latin = results(tmp_path / "out")
    expected = engine.chat([{"role": "user", "content": "Café chat"}], max_tokens=4, temperature=0)
    assert first["error"] is None and first["response"]["body"]["choices"] == expected["choices"]
    ChatCompletion.model_validate(first["response"]["body"])
    assert "line 2" in cut["error"]["message"] and "max_tokens" in too_long["error"]["message"]
    assert latin["error"]["message"] == "line 9 is not UTF-8 text"


def test_a_batch_that_is_killed_goes_on_with_no_row_lost_or_doubled(command, tmp_path):
    (tmp_path / "in").write_text("".join(row(str(number)) for number in range(400)))
    out, command = tmp_path / "out", [*command, "--random-seed=1", "--max-running-requests=2"]

    def answers():
        return [(each["custom_id"], each["response"]["body"]["choices"]) for each in results(out)]

    assert run(*command, "--max-running-requests=64").returncode == 0
    expected = answers()
    out.write_bytes(b"")
    for ending, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)]:
        size_bytes = out.stat().st_size
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda: out.stat().st_size > size_bytes + 2000, 120)  # noqa: B023
            process.send_signal(ending)
        assert process.returncode == status
        out.write_bytes(out.read_bytes()[:-40])  # as if it had ended in the middle of a write
    kept = out.read_bytes().rpartition(b"\n")[0]
    (tmp_path / "in").write_bytes((tmp_path / "in").read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert run(*command, "--max-running-requests=64").returncode == 0
    assert answers() == expected and out.read_bytes().startswith(kept)
    assert [name for name, _ in expected] == list(map(str, range(400)))


@pytest.mark.parametrize("content", ["notes with no newline", '{"id":"batch_req_0","error":null}\n'])
def test_another_file_is_left_as_it_is(command, tmp_path, content):
    (tmp_path / "in").write_text(row("a"))
    (tmp_path / "out").write_text(content)
    assert "is not the result of this input and model" in run(*command).stderr
    assert (tmp_path / "out").read_text() == content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n\n", "it is empty"),
        (row("a").encode("utf-16"), "line 1 is not UTF-8 text"),
        (json.dumps([json.loads(row("a"))], indent=1).encode(), "line 1 is not a request"),
        (b'{"prompt": "a"}', "missing required field `custom_id`"),
    ],
)
def test_a_file_with_no_request_is_refused_whole(tmp_path, content, cause):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(baton.SetupError, match=cause):
        BatchInput(tmp_path / "in")


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ("a " * 100, GREEDY),
        ("a " * 10**4, GREEDY),
        ("a", {"max_new_tokens": 100}),
        ("", GREEDY),
        ("a", {"regex": "("}),
    ],
    ids=["too long", "far too long", "too long an answer", "empty", "grammar"],
)
def test_an_engine_names_a_bad_row_or_goes_on_past_it(engine, prompt, params):
    prompts, all_params = ["one", "two", prompt, "four"], [GREEDY, GREEDY, params, GREEDY]
    with pytest.raises(baton.RequestError, match="at index 2 of the batch"):
        engine.generate(prompts, all_params)
    *first, error, last = engine.generate(prompts, all_params, return_exceptions=True)
    expected = engine.generate(["one", "two", "four"], GREEDY)
    assert [each["output_ids"] for each in (*first, last)] == [each["output_ids"] for each in expected]
    assert isinstance(error, baton.RequestError)


def test_a_bad_row_keeps_the_places_of_its_samples(engine):
    answers = engine.generate(["", "a"], GREEDY | {"n": 2}, return_exceptions=True)
    assert list(map(type, answers)) == [baton.RequestError] * 2 + [dict] * 2


def test_a_batch_of_embeddings_names_a_bad_row_or_goes_on(engine):
    with pytest.raises(baton.RequestError, match="at index 1 of the batch"):
        engine.encode(["a", "a " * 100])
    good, error = engine.encode(["a", "a " * 100], return_exceptions=True)
    assert good["embedding"] == engine.encode("a")["embedding"] and "too long" in error.message


def test_an_engine_takes_a_log_level_and_names_an_unknown_option(tiny_model, request):
    request.addfinalizer(lambda: logging.getLogger("baton").setLevel(logging.NOTSET))
    with baton.Engine(tiny_model, log_level="error", max_total_tokens=64):
        assert logging.getLogger("baton").level == logging.ERROR
    with pytest.raises(baton.SetupError, match="no option tp_sise; did you mean tp_size"):
        baton.Engine(tiny_model, tp_sise=1)
