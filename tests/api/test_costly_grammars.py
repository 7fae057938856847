"""What a grammar costs is bounded, ends with its request, and falls on no other request."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.servers import serve, together, wait_until

pytestmark = pytest.mark.slow

COMPLETE = "/v1/completions"
WORDS = {"prompt": "a", "regex": "([a-z]{1,5} ){150}", "max_tokens": 400, "seed": 1}
ANY_OBJECT = {"prompt": "a", "response_format": {"type": "json_object"}, "max_tokens": 4}
MANY_PROPERTIES = {"json_schema": {"properties": {f"{number:x}": {} for number in range(23000)}}}
DOUBLING = "".join(f"r{level}: r{level + 1} r{level + 1}\n" for level in range(30)) + "r30: /a{2000}/"
# The converter takes a pass over all rules for each link of the chain.
LONG_GBNF = "root ::= r0\n" + "".join(f"r{link} ::= r{link + 1}\n" for link in range(14000)) + 'r14000 ::= "a"'


@pytest.fixture(scope="module")
def worker(tiny_model, tmp_path_factory):
    """Its folder is gone before its first grammar."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("moving") / "model")
    with serve(folder, "--max-total-tokens", 8192, "--threads", 1) as server:
        folder.rename(folder.with_name("moved"))
        yield server


def helpers(worker):
    return psutil.Process(worker.process.pid).children(recursive=True)


def busy(worker):
    """The forked processes that have computed for longer than any quick grammar does."""
    found = []
    for process in helpers(worker):
        with suppress(psutil.NoSuchProcess):
            if process.ppid() != worker.process.pid and sum(process.cpu_times()[:2]) > 0.5:
                found.append(process)
    return found


def text(worker, body):
    return worker.ok(COMPLETE, body)["choices"][0]["text"]


def test_grammars_need_no_file(worker):
    assert text(worker, ANY_OBJECT).startswith("{")


@pytest.mark.parametrize(
    "fields", [MANY_PROPERTIES, {"ebnf": LONG_GBNF}, {"ebnf": f"start: r0\n{DOUBLING}"}], ids=["schema", "gbnf", "lark"]
)
def test_compiling_holds_up_nobody_and_ends_when_its_client_leaves(worker, fields):
    earlier = busy(worker)
    with ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(worker.send_only(COMPLETE, {"prompt": "a"} | fields))
        [compiling] = wait_until(lambda: set(busy(worker)) - set(earlier), 30)
        assert text(worker, ANY_OBJECT).startswith("{")
        assert compiling.is_running()
    wait_until(lambda: not compiling.is_running(), 3)


def test_compiling_ends_with_the_refusal(worker):
    earlier = busy(worker)
    status, reply = worker.call(COMPLETE, {"prompt": "a"} | MANY_PROPERTIES)
    assert status == 400 and "json_schema takes more than the limit of 5 s" in reply["error"]["message"]
    wait_until(lambda: set(busy(worker)) <= set(earlier), 1)


def test_products_are_refused_and_take_none_of_the_workers_memory(worker):
    options = [[{"properties": {f"{side}{level}": {"enum": list(range(200))}}} for side in "ab"] for level in range(30)]
    before_bytes = psutil.Process(worker.process.pid).memory_info().rss
    for fields in (
        {"json_schema": {"allOf": [{"anyOf": each} for each in options]}},
        {"regex": "((a{999}){999}){999}"},
    ):
        status, reply = worker.call(COMPLETE, {"prompt": "a"} | fields)
        assert status == 400 and reply["error"]["param"] in fields
    assert psutil.Process(worker.process.pid).memory_info().rss < before_bytes + 2**25


def test_a_mask_without_end_fails_its_own_request_alone(worker):
    expected = text(worker, WORDS)
    with ThreadPoolExecutor() as pool:
        costly = pool.submit(worker.call, COMPLETE, {"prompt": "a", "ebnf": f"start: /[xy]/ r0\n{DOUBLING}"})
        while not costly.done():
            assert text(worker, WORDS) == expected
    status, reply = costly.result()
    assert status == 400 and "ebnf takes more than the limit of 1 s for one token" in reply["error"]["message"]
    worker.wait_until_idle()


def test_slow_grammars_are_still_followed(worker):
    ambiguous = {"prompt": "a", "ebnf": 'start: s "."\ns: s s | /[a-z ]/', "max_tokens": 10, "seed": 1}
    large = {"properties": {f"p{number}": {"const": 1} for number in range(4000)}, "type": "object"}
    large["required"] = list(large["properties"])
    bodies = [ambiguous, {"prompt": "a", "json_schema": large, "max_tokens": 8}, WORDS]
    first, second, third = together(lambda body: text(worker, body), bodies)
    assert re.fullmatch(r"[a-z ]+\.?", first) and second.startswith('{"p0": 1') and third == text(worker, WORDS)


def test_an_answer_outlives_the_grammar_processes(worker):
    expected, pieces = text(worker, WORDS), []
    for event in worker.events(COMPLETE, WORDS):
        assert "error" not in event, event
        pieces.append(event["choices"][0]["text"])
        if len(pieces) == 3:
            psutil.Process(worker.process.pid).suspend()  # so that it finds them all gone
            for process in (killed := helpers(worker)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            wait_until(lambda killed=killed: not any(map(is_computing, killed)))
            psutil.Process(worker.process.pid).resume()
    assert "".join(pieces) == expected


def test_the_largest_batch_of_distinct_grammars(worker):
    params = [{"json_schema": json.dumps({"const": number})} for number in range(1024)]
    replies = worker.ok("/generate", {"text": ["a"] * 1024, "sampling_params": params})
    assert [reply["text"] for reply in replies] == [str(number) for number in range(1024)]
    assert len(helpers(worker)) <= 5


def test_no_process_outlives_a_killed_worker(tiny_model):
    with serve(tiny_model, "--max-total-tokens", 1024) as worker:
        with worker.send_only(COMPLETE, {"prompt": "a"} | MANY_PROPERTIES):
            wait_until(lambda: busy(worker), 30)
            left = helpers(worker)
            worker.process.kill()
        wait_until(lambda: not any(map(is_computing, left)), 3)


def is_computing(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
