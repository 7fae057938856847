"""`--slo` on real processes. tests/router/test_prediction.py and tests/core/test_pacing.py have its decisions."""

import os

import pytest

import baton
from tests.engine.answers import CASES, ask, ask_all, bits
from tests.servers import BATON, PLAIN_FLAGS, Server, free_port, serve, wait_until

SLO = "--slo=ttft=50ms,itl=8ms"


def on_core(number):
    return ("taskset", "-c", str(sorted(os.sched_getaffinity(0))[number]), *BATON)


def test_no_answer_changes_and_a_prefill_worker_takes_up_decoding_when_streams_fill_the_other(tiny_model):
    role = ("--max-total-tokens=1024", "--disaggregation-bootstrap-port", free_port(), "--disaggregation-mode")
    with (
        serve(tiny_model, *PLAIN_FLAGS, SLO) as plain,
        serve(tiny_model, *role, "prefill", command=on_core(0)) as prefill,
        serve(tiny_model, *role, "decode", command=on_core(-1)) as decode,
        Server("route", "--prefill", prefill.url, "--decode", decode.url, SLO) as router,
    ):
        expected = bits(ask(plain, case) for case in CASES)
        wait_until(lambda: all(each["healthy"] for each in router.ok("/workers")["workers"]))
        for _ in range(3):  # the router predicts once it has heard of the workers' costs
            assert bits(ask_all(router)) == expected
            wait_until(lambda: decode.ok("/server_info")["speed"]["costs"])
        params = {"max_new_tokens": 300, "ignore_eos": True}

        def has_changed_role():
            next(events := router.events("/generate", {"input_ids": [5] * 700, "sampling_params": params}))
            decode.ok("/pause_generation", {"mode": "in_place"})
            if is_running := decode.stats()["running_requests"]:  # or it was over before the pause
                wait_until(lambda: prefill.ok("/server_info")["role"] == "decode", 30)
            decode.ok("/continue_generation", b"")
            events.close()
            return is_running

        wait_until(has_changed_role, 60)
        wait_until(lambda: len(router.workers("decode")) == 2)
        assert bits(ask_all(router)) == expected and "is now a decode worker" in router.log


@pytest.mark.parametrize("text", ["2s", "ttft=2", "ttft=0s", "gap=1s", "itl=1s,itl=2s", "", "ttft=²s"])
def test_a_bad_slo_is_refused_by_name(tiny_model, text):
    with pytest.raises(baton.SetupError, match="--slo is not valid"):
        baton.Engine(tiny_model, slo=text)
