"""The arithmetic of goodput, on times that are given."""

import pytest

from baton.bench.goodput import Outcome, summarise
from baton.core.slo import DEFAULT_SLO, Slo


def test_each_request_is_good_or_misses_for_one_cause():
    outcomes = [
        Outcome(0, 10, 3, [1, 1.0625, 1.125]),
        Outcome(1, 10, 1, [3]),
        Outcome(1, 10, 2, [3.5, 4]),
        Outcome(2, 10, 2, [2.5, 3]),
        Outcome(3, 99, 0, [], "too long for the server", 3.5),
    ]
    summary = summarise(outcomes, DEFAULT_SLO)
    assert summary.misses == {"over the ttft limit": 1, "over the itl limit": 1, "too long for the server": 1}
    assert (summary.duration_s, summary.goodput_requests_per_s, summary.within_slo_share) == (4, 0.5, 0.4)
    assert (summary.requests_per_s, summary.prompt_tokens_per_s, summary.output_tokens_per_s) == (1, 10, 2)
    assert (summary.first_token_ms["p50"], summary.token_gap_ms["max"]) == (1000, 500)
    assert summarise([], DEFAULT_SLO).goodput_requests_per_s == 0


@pytest.mark.parametrize(
    ("slo", "gaps", "miss"),
    [
        ("itl=100ms", 99, "over the itl limit"),
        ("itl=100ms", 100, None),
        ("tpot=100ms", 99, None),
        ("tpot=15ms", 99, "over the tpot limit"),
        ("e2e=1s", 99, "over the e2e limit"),
    ],
)
def test_one_pause_in_an_answer(slo, gaps, miss):
    assert Outcome(0, 1, gaps + 1, [0, *(1 + 0.01 * step for step in range(gaps))]).miss(Slo.parse(slo)) == miss


def test_limits_need_a_name_and_a_unit():
    assert Slo.parse("TTFT=2000ms, itl=0.1s") == DEFAULT_SLO == Slo.parse(str(DEFAULT_SLO))
    for text in ("", "ttft=2", "ttft=0s", "speed=1s", "itl=1s,itl=2s"):
        with pytest.raises(ValueError, match="limit"):
            Slo.parse(text)
