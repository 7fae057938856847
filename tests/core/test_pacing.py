"""Steps that are sized by time. A simulated step takes 10 ms, and 1 ms for each row."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from baton.core.scheduler import SchedulerLimits
from baton.core.slo import Slo
from baton.core.step import USUAL_CORE_WEIGHT
from tests.core.helpers import PAGE, request, serve

pytestmark = pytest.mark.fast

CHUNK = 200


@pytest.fixture
def add_worker(cluster):
    cluster.row_s, cluster.delay, cluster.step_delay = 0.001, lambda: 0.0, cluster.seconds_for

    def add(is_chunk_given=False, chunk_tokens=CHUNK, pages=4000, batch=64, has_whole_prompts=False):
        limits = SchedulerLimits(
            batch, chunk_tokens, 2, is_chunk_given=is_chunk_given, has_whole_prompts=has_whole_prompts
        )
        worker = cluster.add_worker(pages, PAGE, limits, not has_whole_prompts)
        for length in (1, 16, 32, 64, 100, 200):  # so that it knows its costs
            serve(cluster, worker, request(f"warm{length}", prompt(length, length + 1), 1 if has_whole_prompts else 4))
        worker.plans.clear()
        return worker

    return add


def prompt(length, kind):
    return [kind % 11, kind // 11 % 11, *[5] * length][:length]


def replay(cluster, worker, *timed_requests, prefill=None):
    """Each request's token times, from its arrival."""
    times_s, start_s = {each.id: [] for _, each in timed_requests}, cluster.clock.now_s
    for delay_s, each in timed_requests:
        each = replace(each, arrival_s=start_s + delay_s)
        cluster.clients[each.id] = lambda by, _, each=each: (
            by is worker and times_s[each.id].append(cluster.clock.now_s - each.arrival_s)
        )
        if prefill and each.id.startswith("split"):
            cluster.clock.after(delay_s, lambda each=each: cluster.submit_split(each, prefill, worker))
        else:
            cluster.clock.after(delay_s, lambda each=each: cluster.submit(each, worker))
    cluster.clock.run()
    return times_s


def longest_gap_s(times_s):
    return max(later - earlier for earlier, later in pairwise(times_s))


@pytest.mark.parametrize(
    ("slo", "options", "least_s", "most_s"),
    [
        (None, {}, 0.04, 0.061),  # five steps of two streams
        (None, {"is_chunk_given": True}, 0.21, 0.212),
        (Slo(itl_s=0.03), {}, 0.02, 0.03),
        (Slo(itl_s=0.15), {"is_chunk_given": True}, 0.1, 0.15),
        (Slo(itl_s=0.15), {"is_chunk_given": True, "chunk_tokens": 20}, 0.03, 0.032),
        (Slo(itl_s=0.001), {}, 0.04, 0.061),  # which no step could keep
    ],
)
def test_a_prompt_pauses_a_stream_by_what_its_gap_allows(cluster, add_worker, slo, options, least_s, most_s):
    stream, long = request("stream", [1], 100, slo=slo), request("long", prompt(600, 50), 1, slo=slo)
    assert least_s < longest_gap_s(replay(cluster, add_worker(**options), (0, stream), (0.1, long))["stream"]) < most_s


def test_with_nothing_streaming_a_step_takes_a_full_chunk(cluster, add_worker):
    replay(cluster, worker := add_worker(), (0, request("long", prompt(600, 50), 1, slo=Slo(9, 0.03))))
    assert [plan.rows for plan in worker.plans] == [CHUNK] * 3


@pytest.mark.parametrize("slo", [Slo(tpot_s=0.02), Slo(e2e_s=2)])
def test_a_mean_gap_and_a_total_time_are_kept(cluster, add_worker, slo):
    stream, long = request("stream", [1], 100, slo=slo), request("long", prompt(1500, 50), 1, slo=slo)
    times_s = replay(cluster, add_worker(), (0, stream), (0.05, long))["stream"]
    assert 1.5 < times_s[-1] < 2


def test_a_handed_off_stream_s_first_gap_is_one_step(cluster, add_worker):
    decode, prefill, slo = add_worker(), add_worker(), Slo(9, 0.05)
    others = (0, request("stream", [1], 60, slo=slo)), (0.05, request("long", prompt(900, 50), 1, slo=slo))
    times_s = replay(cluster, decode, *others, (0.3, request("split", prompt(9, 60), 5, slo=slo)), prefill=prefill)
    assert 0.03 < longest_gap_s(times_s["split"]) < 0.05


def test_prompts_that_can_meet_the_slo_go_before_one_that_would_make_them_miss(cluster, add_worker):
    slo = Slo(ttft_s=1)
    short = [(0.01, request(f"short{number}", prompt(70, 60 + number), 1, slo=slo)) for number in range(6)]
    times_s = replay(cluster, worker := add_worker(), (0, request("long", prompt(900, 50), 1, slo=slo)), *short)
    assert sum(each[0] < 1 for each in times_s.values()) == 6 and times_s["long"][0] > 1
    assert max(plan.core_weight for plan in worker.plans) > USUAL_CORE_WEIGHT


@pytest.mark.parametrize(("ttft_s", "steps_in_flight"), [(3, 1), (9, 2)])
def test_no_step_is_planned_behind_one_that_is_long_for_the_first_token(cluster, add_worker, ttft_s, steps_in_flight):
    """A step of this prompt takes 0.21 s."""
    worker, planned = add_worker(), []
    cluster.clock.after(0.1, lambda: planned.append(len(worker.plans)))
    replay(cluster, worker, (0, request("long", prompt(1000, 50), 1, slo=Slo(ttft_s))))
    assert planned == [steps_in_flight]


def test_a_late_prompt_does_not_starve(cluster, add_worker):
    """Prompts that are on time keep the worker busy for twelve seconds."""
    slo = Slo(ttft_s=0.8)
    flood = [(0.1 * at, request(f"r{at}", prompt(101, at), 1, slo=slo)) for at in range(120)]
    times_s = replay(cluster, add_worker(), *flood, (0.5, request("long", [10, 10, *[6] * 900], 1, slo=slo)))
    assert times_s["long"][0] < 5 and sum(each[0] < 0.8 for each in times_s.values()) > 90


@pytest.mark.parametrize(("slo", "prompt_slo"), [(Slo(2, e2e_s=7), Slo(2, e2e_s=7)), (Slo(itl_s=0.014), None)])
def test_a_stream_s_limit_does_not_shut_prompts_out(cluster, add_worker, slo, prompt_slo):
    """The first total leaves its token limit just one step a token. The second limit is another client's."""
    stream, short = request("stream", [1], 600, slo=slo), request("short", prompt(50, 50), 1, slo=prompt_slo)
    assert replay(cluster, add_worker(), (0, stream), (0.1, short))["short"][0] < 0.5


def test_prompts_that_will_not_stream_do_not_lengthen_a_pause(cluster, add_worker):
    queue = [(0.1, request(f"r{number}", prompt(60, number), 1)) for number in range(40)]
    assert longest_gap_s(replay(cluster, add_worker(), (0, request("stream", [1], 100)), *queue)["stream"]) < 0.06


def test_a_prompt_goes_on_when_the_stream_that_it_yields_to_needs_its_pages(cluster, add_worker):
    """The gap leaves no room for a prompt token, and the stream's last token needs one page more than is left."""
    slo = Slo(itl_s=0.014)
    stream = request("stream", [1], 10 * PAGE + 1, slo=slo)
    long = request("long", prompt(54 * PAGE, 50), 1, slo=slo)
    times_s = replay(cluster, add_worker(pages=64), (0, stream), (0.05, long))
    assert len(times_s["stream"]) == 10 * PAGE + 1 and len(times_s["long"]) == 1


def test_an_encoder_s_late_prompts_run_though_they_exceed_a_step_s_budget(cluster, add_worker):
    passages = [(0, request(f"r{number}", prompt(150, number), 1, slo=Slo(0.3))) for number in range(8)]
    assert all(replay(cluster, add_worker(has_whole_prompts=True), *passages).values())


def test_a_stream_does_not_make_up_for_a_long_pause_at_the_cost_of_new_prompts(cluster, add_worker):
    worker, slo = add_worker(), Slo(1, tpot_s=0.02)
    cluster.clock.after(0.2, lambda: worker.handle(worker.core.set_pause, "in_place"))
    cluster.clock.after(5, lambda: worker.handle(worker.core.set_pause, None))
    stream, short = request("stream", [1], 900, slo=slo), request("short", prompt(50, 50), 1, slo=slo)
    assert replay(cluster, worker, (0, stream), (5.1, short))["short"][0] < 1


def test_a_full_decode_worker_first_admits_the_handoff_that_is_on_time(cluster, add_worker):
    decode, prefill, slo = add_worker(batch=1), add_worker(), Slo(0.5)
    late = [(0.01, request(f"split{number}", prompt(9, number), 50, slo=slo)) for number in range(3)]
    fresh = 1, request("split-fresh", prompt(9, 9), 2, slo=slo)
    times_s = replay(cluster, decode, (0, request("stream", [1], 100, slo=slo)), *late, fresh, prefill=prefill)
    assert times_s["split-fresh"][0] < 0.5 and all(times_s.values())


@pytest.mark.parametrize(("itl_s", "is_full"), [(0.014, True), (0.05, False)])
def test_a_worker_is_full_while_prompts_wait_for_its_streams(cluster, add_worker, itl_s, is_full):
    worker, slo, seen = add_worker(), Slo(itl_s=itl_s), []
    cluster.clock.after(0.5, lambda: seen.append(worker.core.stats()))
    queue = [(0.1, request(f"r{number}", prompt(400, number), 1, slo=slo)) for number in range(4)]
    replay(cluster, worker, (0, request("stream", [1], 100, slo=slo)), *queue)
    assert seen[0].waiting_requests and seen[0].is_full == is_full
