"""`baton.Engine`, as programs use it."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import baton
from tests.features import FEATURES, GENERATE, comparable
from tests.servers import REAL_MODEL, wait_until

GREEDY = {"temperature": 0, "max_new_tokens": 3}
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine():
    with baton.Engine(model_path=REAL_MODEL, backend="cpu") as engine:
        yield engine


def running(engine):
    return engine.get_server_info()["internal_states"][0]["running_requests"]


def test_it_answers_as_the_server_does(engine, plain):
    for path, body in FEATURES.values():
        if method := {GENERATE: engine.generate, "/encode": engine.encode}.get(path):
            assert comparable(method(**body)) == comparable(plain.ok(path, body))


def test_streams_arrays_and_sessions(engine):
    events = list(engine.generate("1, 2, 3, 4,", GREEDY, stream=True))
    assert [(event["text"], len(event["output_ids"])) for event in events] == [(" ", 1), (" 5", 2), (" 5,", 3)]
    assert engine.generate(input_ids=np.arange(5, 9), sampling_params=GREEDY)["meta_info"]["prompt_tokens"] == 4
    session = {"id": engine.open_session()}
    assert [engine.generate(text, GREEDY, session_params=session)["text"] for text in ("1, 2, 3,", " 5,")] == [
        " 4,",
        " 6,",
    ]


def test_inside_a_running_event_loop_as_in_a_notebook(engine):
    async def cell():
        at_once = await asyncio.gather(engine.async_generate("1, 2, 3,", GREEDY), engine.async_encode("a"))
        events = [event async for event in await engine.async_generate("1, 2, 3,", GREEDY, stream=True)]
        return at_once[0]["text"], events[-1]["text"], engine.generate("1, 2, 3,", GREEDY)["text"]

    assert asyncio.run(cell()) == (" 4,",) * 3


def test_leaving_early_aborts(engine):
    stream = engine.generate("Go", ENDLESS, stream=True)
    next(stream)
    stream.close()
    wait_until(lambda: running(engine) == 0)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(engine.async_generate("Go", ENDLESS), 0.2))
    wait_until(lambda: running(engine) == 0)


def test_mistakes_are_named(engine, tiny_model):
    with pytest.raises(baton.RequestError, match="max_tokens is not an option"):
        engine.generate("a", {"max_tokens": 3})
    with pytest.raises(baton.RequestError, match=r"sampling_params\.top_p"):
        engine.generate("a", {"top_p": 3})
    with pytest.raises(baton.SetupError, match="page_sise"):
        baton.Engine(tiny_model, page_sise=4)


def test_shutdown_fails_what_runs_and_leaves_no_thread(tiny_model):
    before = set(threading.enumerate())
    with baton.Engine(tiny_model) as engine:
        stream = engine.generate("Go", {"max_new_tokens": 2000, "ignore_eos": True}, stream=True)
        next(stream)
    with pytest.raises(baton.RequestError, match="shut down"):
        list(stream)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_script_with_no_guard_and_no_shutdown_runs_a_long_batch(tiny_model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import baton\nengine = baton.Engine(model_path={str(tiny_model)!r})\n"
        "print(len(engine.generate(['a'] * 1500, {'max_new_tokens': 2}, progress=True)))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1500\n")
    assert "100%" in done.stderr and "Traceback" not in done.stderr


def test_profiles_and_expert_records(tiny_family, tmp_path):
    with baton.Engine(tiny_family("mixtral"), backend="cpu", profile_dir=str(tmp_path)) as engine:
        engine.start_profile(profile_id="mine")
        engine.start_expert_distribution_record()
        engine.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 1})
        engine.stop_expert_distribution_record()
        assert engine.dump_expert_distribution_record() != engine.dump_expert_distribution_record()
        [trace] = map(Path, engine.stop_profile())
        assert trace.is_relative_to(tmp_path) and "mine" in trace.name and trace.stat().st_size
