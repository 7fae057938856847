"""Splits requests' latency into stages, from the workers' timing reports, and finds the bottleneck."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from baton.config import Role
from baton.core.request import ABORTED
from baton.http import frames
from baton.router.proxy.history import RequestRecord

# Smaller delays are ignored, since every request spends a moment in the queue while it is tokenized.
_MIN_DELAY_SHARE, _MIN_DELAY_S = 0.2, 0.05
_LONG_WAIT_S = 1.0  # for a first token, before a request that has none yet counts
_SUBJECT_AND_REMEDY: dict[Role, tuple[str, str]] = {
    "prefill": ("Prefill is", "Add a prefill worker, on cores of its own."),
    "decode": ("Decode is", "Add a decode worker, or raise --max-running-requests or --max-total-tokens."),
    "unified": ("The unified workers are", "Add a worker."),
}


class Bottleneck(Struct):
    stage: str | None  # "prefill", "decode", "unified", "transfer" or "outage"
    sentence: str


def stages_of(record: RequestRecord) -> frames.StageDurations | None:
    if not (answer := record.decode_share and record.decode_share.report):
        return None
    if record.prefill_share is None:
        return answer.timing
    if not (prefill_share := record.prefill_share.report):
        return None
    prompt = prefill_share.timing
    return frames.StageDurations(prompt.queue_s, prompt.prefill_s, prompt.transfer_s, answer.timing.decode_s)


def find_bottleneck(records: Sequence[RequestRecord], full_roles: Mapping[str, Role], now_s: float) -> Bottleneck:
    """The stage that requests queue for. That need not be the longest: a long output is slow even on idle workers.

    `records` may have requests that are under way. `full_roles` has the workers that now lack room, by URL.
    """
    timed = [(record, stages) for record in records if (stages := stages_of(record))]
    waits_s = _unanswered_waits_s(records, full_roles, now_s)
    if not timed and not waits_s:
        return Bottleneck(None, "No request has been timed in the last minute.")
    work_s = {
        "prefill": sum(stages.prefill_s for _, stages in timed),
        "transfer": sum(stages.transfer_s for _, stages in timed),
        "decode": sum(stages.decode_s for _, stages in timed),
    }
    for record, stages in timed:
        assert record.decode_share and record.decode_share.report
        # Prefill starts only once decode has pages, so its queue includes decode's.
        full_s = min(record.decode_share.report.full_s, stages.queue_s)
        waits_s[record.decode_share.role] += full_s
        waits_s["prefill"] += stages.queue_s - full_s
    total_s = sum(work_s.values()) + sum(waits_s.values())
    role = max(waits_s, key=waits_s.__getitem__)
    if max(waits_s[role], work_s["transfer"]) < max(_MIN_DELAY_SHARE * total_s, _MIN_DELAY_S * len(timed)):
        longest = max(work_s, key=work_s.__getitem__)
        share = work_s[longest] / total_s
        return Bottleneck(None, f"No stage is holding requests up. They spend {share:.0%} of their time in {longest}.")
    if work_s["transfer"] > waits_s[role]:
        delay = f"requests spend {work_s['transfer'] / total_s:.0%} of their time waiting for their pages to arrive"
        return Bottleneck("transfer", f"Transfer is the bottleneck: {delay}. Try a faster transport, or do not split.")
    subject, remedy = _SUBJECT_AND_REMEDY[role]
    delay = f"requests spend {waits_s[role] / total_s:.0%} of their time in that queue"
    return Bottleneck(role, f"{subject} the bottleneck: {delay}. {remedy}")


def _unanswered_waits_s(
    records: Sequence[RequestRecord], full_roles: Mapping[str, Role], now_s: float
) -> defaultdict[Role, float]:
    """Of requests that have no first token yet, or whose clients left before it came. No worker reports those.

    A prompt that waits alone is being computed, so only its time beside others on its worker counts as a queue.
    """
    waits_s, spans_s = defaultdict[Role, float](float), []
    for record in records:
        end_s = record.ended_s or now_s
        is_unanswered = record.status in (200, ABORTED) and record.first_token_s is None and not stages_of(record)
        if is_unanswered and end_s - record.started_s > _LONG_WAIT_S:
            if role := full_roles.get(record.generator_url):
                waits_s[role] += end_s - record.started_s
            elif record.generator_url:
                spans_s.append((record.started_s, end_s, record.prefill_url or record.generator_url))
    reached_s = defaultdict[str, float](float)
    for start_s, end_s, url in sorted(spans_s):
        if start_s < reached_s[url]:
            waits_s["prefill"] += min(end_s, reached_s[url]) - start_s
        reached_s[url] = max(reached_s[url], end_s)
    return waits_s
