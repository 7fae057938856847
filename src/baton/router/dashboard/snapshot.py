"""The data that the dashboard shows. It comes from the router's own records, with no call to a worker."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from baton import __version__
from baton.config import Role
from baton.core.worker import sum_stats
from baton.errors import RequestError
from baton.http import frames
from baton.router.dashboard.stages import Bottleneck, find_bottleneck, stages_of
from baton.router.fleet.fleet import Fleet
from baton.router.proxy.history import KEPT_SECONDS, Durations, History, RequestRecord, Second

_RECENT_S = 60
_HEADLINE_S = 10
_SHOWN_REQUESTS = 20


class WorkerCard(Struct):
    url: str
    role: Role
    problem: str | None
    state: dict[str, int | bool]  # empty while it is down
    tiers: dict[str, dict[str, int]]
    prompt_tokens: int  # summed over the requests in the router's history
    cached_tokens: int


class Traffic(Struct):
    """Throughput, TTFT and inter-token latency over whole seconds. A percentile is None with no samples."""

    tokens_per_s: float
    first_token_p50_s: float | None
    first_token_p99_s: float | None
    gap_p50_s: float | None
    gap_p99_s: float | None


class RequestRow(Struct):
    number: int
    path: str
    status: int
    total_s: float
    first_token_s: float | None
    prompt_tokens: int | None
    output_tokens: int
    is_split: bool
    stages_s: dict[str, float] | None


class Snapshot(Struct):
    version: str
    model: str
    bottleneck: Bottleneck  # or an outage
    slo: str | None
    within_slo_share: float | None  # of the last minute's requests
    workers: list[WorkerCard]
    lately: Traffic
    seconds: list[Traffic]  # oldest first
    requests: list[RequestRow]  # newest first


def take_snapshot(fleet: Fleet, history: History, is_draining: bool, now_s: float) -> Snapshot:
    records, known = list(history.records), {second.number: second for second in history.seconds}
    seconds = [known.get(number) or Second(number) for number in range(int(now_s) - KEPT_SECONDS, int(now_s))]
    recent = [record for record in records if now_s - record.ended_s < _RECENT_S]
    judged = [record.meets_slo for record in recent if record.meets_slo is not None]
    full = [each for each in fleet.workers if each.is_up and sum_stats(each.info.internal_states)["is_full"]]
    bottleneck = find_bottleneck([*recent, *history.active], {each.url: each.role for each in full}, now_s)
    return Snapshot(
        version=__version__,
        model=next((worker.info.served_model_name for worker in fleet.workers if fleet.is_current(worker)), ""),
        bottleneck=_with_outage(fleet, is_draining, bottleneck),
        slo=str(history.slo) if history.slo else None,
        within_slo_share=sum(judged) / len(judged) if judged else None,
        workers=_worker_cards(fleet, records),
        lately=_traffic(seconds[-_HEADLINE_S:]),
        seconds=[_traffic([second]) for second in seconds],
        requests=[_request_row(record) for record in reversed(records[-_SHOWN_REQUESTS:])],
    )


def _with_outage(fleet: Fleet, is_draining: bool, bottleneck: Bottleneck) -> Bottleneck:
    if is_draining:
        return Bottleneck("outage", "The router is draining, and takes no new requests.")
    try:
        generators = fleet.generators()
    except RequestError as error:
        return Bottleneck("outage", f"{error.message[0].upper()}{error.message[1:]}.")
    if all(worker.is_paused for worker in generators):
        return Bottleneck("outage", "Generation is paused, so requests wait. POST /continue_generation resumes it.")
    if out := sum(fleet.problem_of(worker) is not None for worker in fleet.workers):
        count = f"{out} of {len(fleet.workers)} workers {'is' if out == 1 else 'are'} out of rotation."
        return Bottleneck(bottleneck.stage, f"{count} {bottleneck.sentence}")
    return bottleneck


def _worker_cards(fleet: Fleet, records: Sequence[RequestRecord]) -> list[WorkerCard]:
    prompt_tokens, cached_tokens = Counter[str](), Counter[str]()
    for record in records:
        for visit in (record.prefill_share, record.decode_share):
            if not (visit and (report := visit.report)):
                continue
            prompt_tokens[visit.url] += report.prompt_tokens
            if record.prefill_share and visit is record.decode_share:  # all that was not transferred was cached
                cached_tokens[visit.url] += max(report.prompt_tokens - report.transferred_tokens, 0)
            else:
                cached_tokens[visit.url] += report.cached_tokens
    return [
        WorkerCard(
            worker.url,
            worker.role,
            fleet.problem_of(worker),
            sum_stats(worker.info.internal_states) if worker.is_up else {},
            worker.info.tiers,
            prompt_tokens[worker.url],
            cached_tokens[worker.url],
        )
        for worker in fleet.workers
    ]


def _traffic(seconds: Sequence[Second]) -> Traffic:
    first_tokens, gaps = Durations(), Durations()
    for second in seconds:
        first_tokens.merge(second.first_tokens)
        gaps.merge(second.gaps)
    return Traffic(
        sum(second.output_tokens for second in seconds) / len(seconds),
        first_tokens.percentile(0.5),
        first_tokens.percentile(0.99),
        gaps.percentile(0.5),
        gaps.percentile(0.99),
    )


def _request_row(record: RequestRecord) -> RequestRow:
    report, stages = record.decode_share.report if record.decode_share else None, stages_of(record)
    return RequestRow(
        number=record.number,
        path=record.path,
        status=record.status,
        total_s=record.ended_s - record.started_s,
        first_token_s=record.first_token_s,
        prompt_tokens=report.prompt_tokens if report else None,
        output_tokens=record.output_tokens,
        is_split=record.prefill_share is not None,
        stages_s=_by_name(stages) if stages else None,
    )


def _by_name(stages: frames.StageDurations) -> dict[str, float]:
    return {
        "queue": stages.queue_s,
        "prefill": stages.prefill_s,
        "transfer": stages.transfer_s,
        "decode": stages.decode_s,
    }
