"""What the core does to save work, which the right answers of the simulator's scenarios do not show."""

import pytest

from baton.core.handoff.protocol import BOOTSTRAP_TIMEOUT_S, Commit, Ready, Reserve, Room, SendPages
from baton.core.pages import Headroom, OwnershipError, Prefix
from baton.core.queue import MAX_OVERTAKEN
from baton.core.request import MilestoneReached, Namespace, Output
from baton.core.scheduler import SchedulerLimits
from baton.core.step import Tile
from tests.core.helpers import PAGE, request, serve
from tests.simulator.scenario import check_ending

pytestmark = pytest.mark.fast

LIMITS = SchedulerLimits(max_running_requests=16, chunk_tokens=8, steps_in_flight=2)


@pytest.mark.parametrize("split", [False, True])
def test_requests_behind_one_cold_prefix_compute_it_once(cluster, split):
    reader = cluster.add_worker(100, PAGE, LIMITS)
    answerer = cluster.add_worker(100, PAGE, LIMITS) if split else reader
    requests = [request(f"r{n}", [7] * 40 + [n], 1) for n in range(6)]
    reports = serve(cluster, answerer, *requests, prefill=reader if split else None)
    assert reader.core.stats().computed_tokens == 40 + 6
    assert sum(report.transferred_tokens for report in reports) == (40 + 6 if split else 0)


def test_a_long_prompt_is_chunked_and_shares_its_steps_with_decoding(cluster):
    worker = cluster.add_worker(100, PAGE, LIMITS)
    serve(cluster, worker, request("stream", [1], 20), request("long", [2] * 32, 1))
    mixed = [[len(segment.tokens) for segment in plan.segments] for plan in worker.plans if len(plan.segments) > 1]
    assert mixed == [[1, 8]] * 4


def test_a_step_is_charged_for_the_whole_of_a_tile(cluster):
    worker, images = cluster.add_worker(100, PAGE, LIMITS), {"tiles": (Tile(0, 14, b"a", columns=7),)}
    serve(cluster, worker, request("first", [1] * 14, 1, **images))
    worker.plans.clear()
    serve(cluster, worker, *(request(f"r{n}", [1] * 14 + [n], 1, **images) for n in range(2)))
    assert [[len(segment.tokens) for segment in plan.segments] for plan in worker.plans] == [[3], [3]]


def test_an_encoders_prompts_are_never_chunked(cluster):
    worker = cluster.add_worker(100, PAGE, SchedulerLimits(16, 8, 2, has_whole_prompts=True), False)
    serve(cluster, worker, *(request(f"r{n}", [n] * length, 1) for n, length in enumerate([3, 20, 6, 4, 4])))
    steps = [[len(segment.tokens) for segment in plan.segments] for plan in worker.plans]
    assert sorted(length for step in steps for length in step) == [3, 4, 4, 6, 20]
    assert all(sum(step) <= 8 for step in steps if step != [20])


def test_eviction_takes_the_least_recently_used_prefix(cluster):
    worker = cluster.add_worker(5, PAGE, LIMITS)
    for number, token in enumerate([1, 2, 1, 3]):
        serve(cluster, worker, request(f"r{number}", [token] * 9, 1))
    [kept] = serve(cluster, worker, request("kept", [1] * 9, 1))
    [evicted] = serve(cluster, worker, request("evicted", [2] * 9, 1))
    assert (kept.cached_tokens, evicted.cached_tokens) == (8, 0)


@pytest.mark.parametrize(("length", "transferred"), [(7, 3), (8, 0), (9, 1), (3, 3)])
def test_decode_is_sent_only_what_it_lacks_and_computes_no_prompt_token(cluster, length, transferred):
    prefill, decode = (cluster.add_worker(20, PAGE, LIMITS) for _ in range(2))
    serve(cluster, decode, request("first", [5] * 8, 1), prefill=prefill)
    [report] = serve(cluster, decode, request("second", [5] * length, 4), prefill=prefill)
    assert report.transferred_tokens == transferred
    assert [segment.start for plan in decode.plans for segment in plan.segments] == [length + n for n in range(3)]


def test_pages_leave_chunk_by_chunk(cluster):
    prefill, decode = (cluster.add_worker(20, PAGE, LIMITS) for _ in range(2))
    sends, carry_out = [], prefill._carry_out
    prefill._carry_out = lambda effect: (sends.append(effect), carry_out(effect))
    serve(cluster, decode, request("r", [5] * 26), prefill=prefill)
    assert [len(send.pages) for send in sends if isinstance(send, SendPages)] == [2, 2, 2, 1]


def test_milestones_come_before_the_output(cluster):
    prefill, decode = (cluster.add_worker(20, PAGE, LIMITS) for _ in range(2))
    effects, carry_out = [], prefill._carry_out
    prefill._carry_out = lambda effect: (effects.append(effect), carry_out(effect))
    serve(cluster, decode, request("r", [5] * 26), prefill=prefill)
    reported = [effect for effect in effects if isinstance(effect, MilestoneReached | Output)]
    assert reported == [MilestoneReached("r", "admitted"), MilestoneReached("r", "computed"), *prefill.ends["r"]]


def test_a_side_that_is_never_joined_times_out(cluster):
    prefill, decode = (cluster.add_worker(20, PAGE, LIMITS) for _ in range(2))
    prefill.timed(prefill.core.submit_prefill, request("lone prefill", [1]), Room(1))
    decode.timed(decode.core.submit_decode, request("lone decode", [1]), cluster.link(decode, prefill).name, Room(2))
    cluster.clock.run()
    assert decode.core.stats().used_pages == prefill.core.stats().used_pages == 0
    cluster.expire(BOOTSTRAP_TIMEOUT_S)
    assert [prefill.ends["lone prefill"][0].status, decode.ends["lone decode"][0].status] == [504, 504]
    assert prefill.core.is_idle and decode.core.is_idle


def test_two_prompts_in_one_room_fail_both(cluster):
    prefill, decode = (cluster.add_worker(20, PAGE, LIMITS) for _ in range(2))
    prefill.timed(prefill.core.submit_prefill, request("r", [1, 2]), Room(1))
    decode.timed(decode.core.submit_decode, request("r", [1, 3]), cluster.link(decode, prefill).name, Room(1))
    cluster.clock.run()
    assert all("different prompts" in worker.ends["r"][0].message for worker in (prefill, decode))


@pytest.mark.parametrize(
    "messages",
    [
        [Commit(0, 1, None, 0, ())],
        [Ready(0), Ready(0)],
        [Ready(0), Commit(0, 10**6, None, 0, ())],
    ],
)
def test_decode_fails_a_handoff_on_a_message_out_of_place(cluster, messages):
    prefill, decode = (cluster.add_worker(20, PAGE, LIMITS) for _ in range(2))
    peer = cluster.link(decode, prefill).name
    decode.timed(decode.core.submit_decode, request("r", [1, 2]), peer, Room(1))
    for message in messages:
        decode.timed(decode.core.peer_message, peer, message)
    cluster.clock.run()
    assert "broke the handoff protocol" in decode.ends["r"][0].message
    assert decode.core.is_idle


def test_prefill_fails_a_reservation_beyond_the_prompt(cluster):
    prefill, decode = (cluster.add_worker(20, PAGE, LIMITS) for _ in range(2))
    cluster.submit_split(request("r", [1, 2]), prefill, decode)
    send = decode._send
    decode._send = lambda link, message: send(link, Reserve(0, 9) if isinstance(message, Reserve) else message)
    cluster.clock.run()
    assert all("broke the handoff protocol" in worker.ends["r"][0].message for worker in (prefill, decode))


def test_the_idle_check_reports_a_leak(cluster):
    worker = cluster.add_worker(20, PAGE, LIMITS)
    worker.core._pool.lease(Prefix([], 0), 5, None, Headroom())
    with pytest.raises(OwnershipError, match="2 KV pages"):
        worker.core.check_leaks()


def test_a_short_prompt_does_not_wait_for_a_long_handoff_that_shares_one_page(cluster):
    busy, free, decode = (cluster.add_worker(200, PAGE, LIMITS) for _ in range(3))
    cluster.submit_split(request("long", [1] * 400), busy, decode)
    ended_before = []
    cluster.clock.at(0.3, lambda: cluster.submit_split(request("short", [1] * 4 + [2]), free, decode))
    cluster.clock.at(0.8, lambda: ended_before.extend(decode.ends))
    cluster.clock.run()
    assert ended_before == ["short"]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", "abc"), ("lpm", "bac"), ("priority", "cab")])
def test_each_policy_has_its_order(cluster, policy, order):
    worker = cluster.add_worker(100, PAGE, SchedulerLimits(1, 8, 2, policy))
    serve(cluster, worker, request("warm", [2] * 9))
    waiting = [request("a", [1] * 9), request("b", [2] * 9), request("c", [3] * 9, priority=5)]
    serve(cluster, worker, request("running", [4]), *waiting)
    assert "".join(list(worker.ends)[2:]) == order


@pytest.mark.parametrize("policy", ["lpm", "priority"])
def test_no_policy_starves_a_request(cluster, policy):
    worker = cluster.add_worker(100, PAGE, SchedulerLimits(1, 8, 2, policy))
    favoured = [request(f"r{number}", [2] * 9, 1, priority=9) for number in range(3 * MAX_OVERTAKEN)]
    serve(cluster, worker, favoured[0], request("plain", [1] * 9), *favoured[1:])
    assert list(worker.ends).index("plain") == MAX_OVERTAKEN + 1


def test_namespaces_share_nothing_with_each_other(cluster):
    worker = cluster.add_worker(100, PAGE, LIMITS)
    salted = [request(f"r{n}", [1] * 9, namespace=Namespace(salt)) for n, salt in enumerate(["a", "b", "a", ""])]
    assert [report.cached_tokens for report in serve(cluster, worker, *salted)] == [0, 0, 8, 0]


@pytest.mark.parametrize(("pause", "is_flushed"), [("in_place", False), ("retract", True)])
def test_a_pause_loses_no_token(cluster, pause, is_flushed):
    worker, long = cluster.add_worker(100, PAGE, LIMITS), request("r", [1] * 9, 30)
    cluster.submit(long, worker)
    cluster.clock.at(0.1, lambda: worker.handle(worker.core.set_pause, pause))
    cluster.clock.run()
    assert 0 < len(worker.ends["r"]) < 30
    assert worker.core.flush_cache() == is_flushed
    worker.handle(worker.core.set_pause, None)
    cluster.clock.run()
    check_ending(long, worker.ends["r"], may_fail=False)


def test_full_pools_and_opposite_orders_need_no_timeout(cluster):
    prefill, decode = (cluster.add_worker(5, PAGE, LIMITS) for _ in range(2))
    requests = [(request(f"r{number}", [number] * 17), Room(number)) for number in range(6)]
    for each, room in requests:
        prefill.timed(prefill.core.submit_prefill, each, room)
    for each, room in reversed(requests):
        decode.timed(decode.core.submit_decode, each, cluster.link(decode, prefill).name, room)
    cluster.clock.run()
    for each, _ in requests:
        check_ending(each, decode.ends[each.id], may_fail=False)


def test_a_prefix_that_decode_has_claimed_cannot_be_evicted_under_it(cluster):
    prefill, decode = cluster.add_worker(20, PAGE, LIMITS), cluster.add_worker(6, PAGE, LIMITS)
    serve(cluster, decode, request("first", [5] * 9, 1), prefill=prefill)
    prefill.handle(prefill.core.set_pause, "in_place")
    cluster.submit_split(claimant := request("claimant", [5] * 12), prefill, decode)
    cluster.clock.run()
    serve(cluster, decode, *(request(f"r{number}", [number] * 8, 1) for number in range(3)))
    prefill.handle(prefill.core.set_pause, None)
    cluster.clock.run()
    check_ending(claimant, decode.ends["claimant"], may_fail=False)
    assert decode.ends["claimant"][0].prompt.transferred_tokens == 4


def test_a_step_has_few_adapters_and_one_that_waits_is_not_passed(cluster):
    worker = cluster.add_worker(100, PAGE, SchedulerLimits(16, chunk_tokens=8, steps_in_flight=2, max_adapters=2))
    adapters = [1, 0, 2, 1, 3, 1]
    serve(cluster, worker, *(request(f"r{n}", [n + 1], 6, adapter=each) for n, each in enumerate(adapters)))
    steps = [[segment.adapter for segment in plan.segments] for plan in worker.plans]
    assert max(len(set(step) - {0}) for step in steps) == 2
    assert [1, 0, 2, 1] in steps
    started = [segment.adapter for plan in worker.plans for segment in plan.segments if segment.start == 0]
    assert started == adapters
