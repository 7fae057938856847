"""One model is in rotation at a time, and an operator can still replace every worker under load."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import groupby

import pytest

from tests.adapters import write_adapter
from tests.checkpoints import write_tiny_llama
from tests.fleets import ASK, GREEDY, SMALL, answer, asking, described, problems, status_code, wait_for_standby
from tests.servers import Server, serve, wait_until

pytestmark = pytest.mark.slow

INT8 = ("--quantization", "int8")
LONG = ASK | {"sampling_params": GREEDY | {"max_new_tokens": 1500}, "return_logprob": False}
SPLIT = ("prefill", "decode")


def start(model, role, *flags, **options):
    mode = ("--disaggregation-mode", role, "--disaggregation-bootstrap-port", 0) if role != "unified" else ()
    return serve(model, *SMALL, *mode, *flags, **options)


@contextmanager
def routing(workers, *flags, **options):
    router = Server("route", "--policy", "round_robin", *flags, **options)
    try:
        wait_until(lambda: "routing at" in router.log, 60)
        for worker in workers:
            router.ok("/workers", {"url": worker.url})
        yield router
    finally:
        router.__exit__()


def runs(answers):
    return [each for each, _ in groupby(answers)]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def pairs(tiny_model):
    """A prefill and a decode worker, and two more that are quantized."""
    workers = [start(tiny_model, role, *flags) for flags in ((), INT8) for role in SPLIT]
    with ExitStack() as stack:
        for worker in workers:
            stack.push(worker)
        assert answer(workers[0].ready()) != answer(workers[2].ready())
        yield [worker.ready() for worker in workers[:2]], [worker.ready() for worker in workers[2:]]


@pytest.mark.parametrize("handoff", ["auto", "always"])
def test_a_newcomer_that_differs_stays_out_and_the_rest_serve(pairs, handoff):
    old, (_, stray) = pairs
    with routing([*old, stray] if handoff == "always" else [old[0], stray], "--handoff", handoff) as router:
        assert "quantization is 'int8'" in wait_for_standby(router, stray.url)
        assert [answer(router) for _ in range(20)] == [answer(old[0])] * 20
        assert router.is_healthy() and status_code(router.url) == 3
        assert router.log.count(f"WARNING the decode worker at {stray.url} is out of rotation") == 1


@pytest.mark.parametrize("route", ["/remove_worker", "/drain"])
@pytest.mark.parametrize("handoff", ["auto", "always"])
def test_adding_new_workers_and_retiring_the_old_fails_no_request(pairs, handoff, route):
    old, new = pairs
    with routing(old, "--handoff", handoff) as router, asking(router) as answers:
        for joining, leaving in zip(new, old, strict=True):
            router.ok("/workers", {"url": joining.url})
            if handoff == "auto":
                router.ok(route, {"url": leaving.url})
        for leaving in old if handoff == "always" else ():
            router.ok(route, {"url": leaving.url})
        assert router.is_healthy()
        wait_until(lambda: answers[-1] == answer(new[0]))
        assert ("changed for good" in router.log) == (route == "/remove_worker")
    for worker in old:
        worker.ok("/undrain", b"")
    assert runs(answers) == [answer(old[0]), answer(new[0])]


def test_a_freeze_lets_another_model_serve_only_until_the_thaw(pairs):
    (_, incumbent), (_, stray) = pairs
    old, new = answer(incumbent), answer(stray)
    with routing([incumbent, stray], patient=False) as router, ThreadPoolExecutor(2) as pool:
        whole = pool.submit(router.ok, "/generate", LONG)
        wait_until(lambda: incumbent.stats()["running_requests"])
        events = router.events("/generate", LONG)
        seen = [next(events)]
        incumbent.process.send_signal(signal.SIGSTOP)
        try:
            rest = pool.submit(list, events)
            assert answer(router) == new
            assert "another serves until" in router.log
            # The stream waits for its own model. The reply that is not streamed starts over.
            seen += rest.result()
            assert whole.result()["output_ids"] == stray.ok("/generate", LONG)["output_ids"]
        finally:
            incumbent.process.send_signal(signal.SIGCONT)
        tokens = seen[-2]["output_ids"]
        assert "error" in seen[-1] and tokens == incumbent.ok("/generate", LONG)["output_ids"][: len(tokens)]
        wait_until(lambda: answer(router) == old)
        assert "for good" not in router.log


@pytest.mark.parametrize(
    ("roles", "handoff", "change"), [(["unified"] * 2, "auto", "checkpoint"), (SPLIT * 2, "always", "setting")]
)
def test_restarting_each_worker_in_place_after_an_update(tiny_model, other_model, tmp_path, roles, handoff, change):
    """A new setting gets the update's weights. A new checkpoint keeps its own."""
    model, flags = (write_tiny_llama(tmp_path, seed=2), ()) if change == "checkpoint" else (tiny_model, INT8)
    with ExitStack() as stack:
        reference = stack.push(start(model if change == "checkpoint" else other_model, "unified", *flags))
        workers = [stack.push(start(tiny_model, role)) for role in roles]
        router = stack.enter_context(routing([worker.ready() for worker in workers], "--handoff", handoff))
        router.ok("/update_weights_from_disk", {"model_path": str(other_model)})
        old, new = answer(router), answer(reference.ready())
        with asking(router) as answers:
            for worker, role in zip(workers, roles, strict=True):
                worker.stop()
                stack.enter_context(start(model, role, *flags, port=worker.port))
                wait_until(lambda: "standby" in (described(router, worker.url)["problem"] or "standby"), 60)  # noqa: B023
            wait_until(lambda: not any(problems(router)) and answers[-1] == new)
        assert runs(answers) == [old, new] and old != new
        assert router.log.count("changed for good") == 1 and status_code(router.url) == 0


def test_whatever_changes_answers_keeps_a_worker_out(pairs, tiny_model, tmp_path):
    def changed(name, file, change):
        path = shutil.copytree(tiny_model, tmp_path / name) / file
        path.write_text(json.dumps(change(json.loads(path.read_text()))))
        return start(path.parent, "unified")

    def with_adapter(seed):
        return start(
            tiny_model, "unified", f"--lora-paths=a={write_adapter(tiny_model, tmp_path / str(seed), seed=seed)}"
        )

    (shutil.copytree(tiny_model, tmp_path / "template") / "chat_template.jinja").write_text("{{ messages }}")
    strays = {
        "tokenizer": changed("case", "tokenizer.json", lambda old: old | {"normalizer": {"type": "Lowercase"}}),
        "chat template": start(tmp_path / "template", "unified"),
        "stop tokens": changed("stop", "generation_config.json", lambda old: old | {"eos_token_id": [77]}),
        "generation defaults": changed("top_k", "generation_config.json", lambda old: old | {"top_k": 3}),
        "served_model_name": start(tiny_model, "unified", "--served-model-name", "other"),
        "adapter a": with_adapter(1),
    }
    with ExitStack() as stack:
        for stray in strays.values():
            stack.push(stray)
        incumbent = stack.enter_context(with_adapter(0))
        router = stack.enter_context(routing([incumbent, pairs[0][1], *(stray.ready() for stray in strays.values())]))
        assert problems(router)[:2] == [None, None]
        for field, stray in strays.items():
            assert f"its {field} is" in wait_for_standby(router, stray.url)
        assert [answer(router, "a") for _ in range(4)] == [answer(incumbent, "a")] * 4


def test_a_restart_with_another_model_between_two_probes_serves_nothing(pairs, tiny_model):
    (_, steady), _ = pairs
    with start(tiny_model, "decode") as first, routing([first, steady]) as router, ExitStack() as stack:
        router.process.send_signal(signal.SIGSTOP)
        first.stop()
        stack.enter_context(start(tiny_model, "decode", *INT8, port=first.port))
        connections = [stack.enter_context(router.send_only("/generate", ASK)) for _ in range(4)]
        router.process.send_signal(signal.SIGCONT)
        replies = [json.load(connection.getresponse()) for connection in connections]
        assert [reply["meta_info"]["output_token_logprobs"] for reply in replies] == [answer(steady)] * 4


def test_a_model_that_cannot_load_the_adapters_can_still_take_over(tiny_model, tmp_path):
    wider = write_tiny_llama(tmp_path / "wider", hidden_size=128)
    with start(wider, "unified") as new, start(tiny_model, "unified") as old, routing([old]) as router:
        router.ok("/load_lora_adapter", {"lora_name": "a", "lora_path": str(write_adapter(tiny_model, tmp_path / "a"))})
        router.ok("/workers", {"url": new.url})
        wait_for_standby(router, new.url)
        router.ok("/remove_worker", {"url": old.url})
        assert answer(router) == answer(new)
        assert "the adapter 'a' is dropped" in router.log
