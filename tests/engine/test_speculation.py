"""Every drafter gives the bits of a worker that does not speculate, over every kind of state."""

import json
from collections import deque

import pytest

import baton
from baton.runtime import machine
from tests import sentencepiece_model
from tests.adapters import write_adapter
from tests.checkpoints import STATE_FAMILIES, write_tiny_llama
from tests.engine import eager
from tests.engine.answers import CASES, ask, ask_all, bits, total
from tests.features import CITY
from tests.servers import PLAIN_FLAGS, REAL_MODEL, Server, free_port, serve, wait_until

SMALL = {"backend": "cpu", "threads": 1, "max_total_tokens": 32768, "page_size": 4, "chunked_prefill_size": 50}
NONE = SMALL | {"speculative_algorithm": "NONE"}


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    eager.make_drafts_free(monkeypatch.setattr)


@pytest.fixture(scope="module")
def rubbish(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("rubbish"), seed=5)


def answers(engine, cases=CASES, **fields):
    params = [{"max_new_tokens": 40, "ignore_eos": True} | sampling for _, sampling in cases]
    return engine.generate(
        input_ids=[prompt for prompt, _ in cases], sampling_params=params, return_logprob=True, **fields
    )


def own_copy(model, quantization="int4"):
    return {"speculative_draft_model_path": str(model), "speculative_draft_model_quantization": quantization}


def drafted_and_accepted(found):
    return [sum(each["meta_info"].get(f"spec_{kind}_token_num", 0) for each in found) for kind in ("draft", "accept")]


@pytest.mark.parametrize("family", ["llama", *STATE_FAMILIES])
def test_each_drafter_changes_no_bit(tiny_family, rubbish, family):
    model = tiny_family(family)
    with baton.Engine(model, **NONE) as engine:
        expected = answers(engine)
        assert drafted_and_accepted(expected) == [0, 0]
    with baton.Engine(model, **SMALL) as engine:
        first, again = answers(engine), answers(engine)  # the second has the first's answers to draft from
        assert bits(first) == bits(again) == bits(expected) and drafted_and_accepted(again)[1] > 150
    with baton.Engine(model, **SMALL, **own_copy(model, "unquant")) as engine:
        found = answers(engine, CASES[:3])  # those with no penalties, which see no earlier drafts
        drafted, accepted = drafted_and_accepted(found)
        assert bits(found) == bits(expected[:3]) and drafted == accepted > 80
    unrelated = {"speculative_draft_model_path": str(rubbish)}
    # At 4 bits a random recurrent model hardly agrees with itself, so 8 bits give the mix of right and wrong drafts.
    for options, least_accepted in ((own_copy(model, "int8"), 50), (own_copy(model), 1), (unrelated, 0)):
        with baton.Engine(model, **SMALL | options) as engine:
            drafted, accepted = drafted_and_accepted(found := answers(engine))
            assert bits(found) == bits(expected) and drafted > accepted >= least_accepted
    with baton.Engine(model, **SMALL | {"max_total_tokens": 300}, **own_copy(model, "int8")) as engine:
        assert bits(answers(engine)) == bits(expected)  # drafts now compete with requests for pages


def test_stops_limits_grammars_and_adapters(tiny_model, tmp_path):
    options = {"lora_paths": [f"tuned={write_adapter(tiny_model, tmp_path)}"], "max_total_tokens": 4096}
    with baton.Engine(tiny_model, **NONE | options) as engine:
        [plain] = answers(engine, CASES[1:2])
        ninth, text = plain["output_ids"][9], plain["text"]
        extras = [{"stop_token_ids": [ninth]}, {"stop": text[40:45]}, {"stop_token_ids": [ninth], "min_new_tokens": 15}]
        extras += [{"max_new_tokens": count} for count in (2, 3, 17)]
        extras += [
            {"json_schema": CITY},
            {"regex": "(one two [a-z]{1,9} ){9}"},
            {"ebnf": 'root ::= "the sum is " [1-9]+'},
        ]
        extras.append(
            {"ebnf": 'start: word "and then one more" word\nword[max_tokens=3]: /[a-z]+/'}
        )  # cannot roll back
        cases = [(CASES[1][0], CASES[1][1] | extra) for extra in extras]
        expected = [answers(engine, cases, lora_path=name, top_logprobs_num=2) for name in (None, "tuned")]
    for drafter in ({}, own_copy(tiny_model, "int8")):
        with baton.Engine(tiny_model, **SMALL | options, **drafter) as engine:
            for name, wanted in [*zip((None, "tuned"), expected, strict=True)] * 2:
                found = answers(engine, cases, lora_path=name, top_logprobs_num=2)
                for key in ("output_top_logprobs", "finish_reason"):
                    assert [each["meta_info"][key] for each in found] == [each["meta_info"][key] for each in wanted]
                assert bits(found) == bits(wanted)
            assert all(drafted_and_accepted([each])[1] for each in found[6:9])


def test_tokens_that_a_grammar_forces_are_free_drafts_and_a_prediction_is_followed(tiny_model):
    sentence, hello = (
        "The quick brown fox jumps over the lazy dog and then runs far away",
        [{"role": "user", "content": "Hi"}],
    )
    with baton.Engine(tiny_model, **SMALL, disable_radix_cache=True) as engine:
        forced = engine.generate("a", {"json_schema": {"const": sentence}})
        assert json.loads(forced["text"]) == sentence and forced["meta_info"]["spec_accept_rate"] == 1
        assert forced["meta_info"]["spec_accept_length"] > 5

        def accepted_tokens(**fields):
            before = engine.get_server_info()["internal_states"][0]["accepted_tokens"]
            text = engine.chat(hello, seed=1, max_tokens=60, **fields)["choices"][0]["message"]["content"]
            return text, engine.get_server_info()["internal_states"][0]["accepted_tokens"] - before

        text, unaided = accepted_tokens()
        again, aided = accepted_tokens(prediction={"type": "content", "content": text})
        assert again == text and aided > unaided + 10


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"tp_size": 2}), ("qwen3_next", {"pp_size": 2}), ("llama", {"dp_size": 2})],
    ids=["tensor", "pipeline", "data"],
)
def test_ranks(tiny_family, family, options):
    model = tiny_family(family)
    with baton.Engine(model, **NONE) as engine:
        expected = bits(answers(engine))
    with baton.Engine(model, **SMALL, **options, **own_copy(model, "int8")) as engine:
        drafted, accepted = drafted_and_accepted(found := answers(engine))
        assert bits(found) == expected and drafted > accepted > 50


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_the_torch_backend_speculates_if_asked(tiny_family, family):
    model, options = tiny_family(family), SMALL | {"backend": "torch", "kv_cache_dtype": "float32"}
    with baton.Engine(model, **options) as engine:
        expected = answers(engine, CASES[:2])
        assert drafted_and_accepted(answers(engine, CASES[:2])) == [0, 0]
    with baton.Engine(model, **options, **own_copy(model, "int8")) as engine:
        drafted, accepted = drafted_and_accepted(found := answers(engine, CASES[:2]))
    assert [each["output_ids"] for each in found] == [
        each["output_ids"] for each in expected
    ] and drafted > accepted > 5


def test_a_decode_worker_killed_in_mid_draft_changes_nothing(tiny_family):
    model = tiny_family("qwen3_next")
    drafting = ("--speculative-draft-model-path", model, "--speculative-draft-model-quantization=int8", "--threads=1")
    params = {"max_new_tokens": 1000, "ignore_eos": True, "sampling_seed": 1, "top_k": 2}
    body = {"input_ids": CASES[3][0], "sampling_params": params, "return_logprob": True}
    with (
        serve(
            model, *PLAIN_FLAGS, "--disaggregation-mode=prefill", "--disaggregation-bootstrap-port", free_port()
        ) as plain,
        serve(model, *drafting, "--disaggregation-mode=decode", command=eager.COMMAND) as first,
        serve(model, *drafting, "--disaggregation-mode=decode", command=eager.COMMAND) as second,
        Server(
            "route", "--prefill", plain.url, "--decode", first.url, "--decode", second.url, "--handoff=always"
        ) as router,
    ):
        wait_until(lambda: all(each["healthy"] for each in router.ok("/workers")["workers"]))
        found = ask_all(router)
        assert bits(found) == bits(ask(plain, case) for case in CASES) and total(found, "transferred_tokens")
        events = router.events("/generate", body)
        for _ in range(50):
            next(events)
        [busy] = [each for each in (first, second) if each.stats()["running_requests"]]
        busy.process.kill()
        [last] = deque(events, maxlen=1)
        assert "is to be resumed" in router.log and last["meta_info"]["spec_accept_length"] > 2
        assert bits([last]) == bits([plain.ok("/generate", body)])
        assert "sglang:spec_accept_length" in router.ok("/metrics")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"speculative_algorithm": "STANDALONE"}, "go together"),
        ({"speculative_algorithm": "NONE", "speculative_draft_model_path": "a"}, "go together"),
        ({"speculative_num_steps": 3}, "--speculative-num-steps does nothing without"),
        ({"speculative_algorithm": "NONE", "speculative_num_draft_tokens": 3}, "speculation is off"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(tiny_model, options, words):
    with pytest.raises(baton.SetupError, match=words):
        baton.Engine(tiny_model, **SMALL | options)


def test_a_draft_model_that_cannot_serve_is_refused_by_name(tiny_model, tmp_path, monkeypatch):
    other = str(sentencepiece_model.write_model(tmp_path))
    with pytest.raises(baton.SetupError, match=f"draft model {other} has another vocabulary"):
        baton.Engine(tiny_model, **SMALL, speculative_draft_model_path=other)
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 3 * 10**8)
    with pytest.raises(baton.SetupError, match=f"draft model {REAL_MODEL} needs 0.3 GB"):
        baton.Engine(tiny_model, **SMALL, speculative_draft_model_path=REAL_MODEL)
