"""Prometheus metrics and load reports, under SGLang's names."""

import time
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton.api.reply import Json
from baton.core.worker import CoreStats
from baton.engine.choice import Choice
from baton.engine.worker import Worker
from baton.runtime.logs import dropped_lines_metric

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2, 4, 7)]
_THROUGHPUT_WINDOW_S = 5
_HIT_RATE_PROMPTS = 256
_DRAFT_COUNTERS = {"drafted_tokens": "Draft tokens that were checked.", "accepted_tokens": "Those that were accepted."}
_TIER_METRICS = {
    "hit_pages": ("hicache_hit_pages_total", "Pages that were loaded from a tier."),
    "read_bytes": ("hicache_read_bytes_total", "Bytes of those pages."),
    "written_bytes": ("hicache_written_bytes_total", "Bytes that were written to a tier."),
    "used_bytes": ("hicache_used_bytes", "Bytes that a tier holds."),
    "faults": ("hicache_faults_total", "Times that a tier was full, slow or gone."),
}

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._recent_tokens: deque[list[int]] = deque(maxlen=_THROUGHPUT_WINDOW_S + 1)  # [second, tokens]
        self._recent_prompts: deque[tuple[int, int]] = deque(maxlen=_HIT_RATE_PROMPTS)  # (cached, all) tokens
        self.registry = CollectorRegistry()
        self.registry.register(self)
        model_name = worker.model.config.model_name

        def counter(name: str, text: str) -> Counter:
            return Counter(f"sglang:{name}", text, ["model_name"], registry=self.registry).labels(model_name)

        def histogram(name: str, text: str) -> Histogram:
            family = Histogram(f"sglang:{name}", text, ["model_name"], registry=self.registry, buckets=_SECONDS)
            return family.labels(model_name)

        self._requests = counter("num_requests_total", "Sequences that have finished.")
        self._prompt_tokens = counter("prompt_tokens_total", "Tokens in prompts.")
        self._cached_tokens = counter("cached_tokens_total", "Prompt tokens found in the prefix cache.")
        self._generated_tokens = counter("generation_tokens_total", "Tokens in answers.")
        self.aborted_requests = counter("num_aborted_requests_total", "Sequences that ended early.")
        self.failed_transfers = counter("num_transfer_failed_reqs_total", "Requests whose handoff failed.")
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self._token_gap = histogram("inter_token_latency_seconds", "Between two tokens of an answer.")
        self._latency = histogram("e2e_request_latency_seconds", "From a request's arrival to its last token.")
        for family in worker.transfer_metrics.histograms:
            self.registry.register(family)

    def count_output(self, choice: Choice, gap_s: float, elapsed_s: float) -> None:
        if choice.finish == "abort":
            return
        if choice.outputs == 1:
            self._first_token.observe(elapsed_s)
            self._prompt_tokens.inc(len(choice.request.prompt))
            self._cached_tokens.inc(choice.prompt.cached_tokens)
            self._recent_prompts.append((choice.prompt.cached_tokens, len(choice.request.prompt)))
        else:
            self._token_gap.observe(gap_s)
        if choice.tokens:
            self._generated_tokens.inc()
            second = int(time.monotonic())
            if not self._recent_tokens or self._recent_tokens[-1][0] != second:
                self._recent_tokens.append([second, 0])
            self._recent_tokens[-1][1] += 1
        if choice.finish:
            self._requests.inc()
            self._latency.observe(elapsed_s)

    def loads(self) -> list[Json]:
        """The entries of `/v1/loads`."""
        return [self._load(replica, stats) for replica, stats in enumerate(self._worker.stats())]

    def collect(self) -> Iterator[Metric]:
        worker, families = self._worker, dict[str, GaugeMetricFamily]()
        labels = {
            "model_name": worker.model.config.model_name,
            "engine_type": worker.role,
            "tp_rank": "0",
            "pp_rank": "0",
        }
        for load, state in zip(self.loads(), worker.stats(), strict=True):
            if len(worker.loops) > 1:
                labels["dp_rank"] = str(load["dp_rank"])
            for name, (text, value) in (self._gauges(load) | _speculation_gauges(state)).items():
                family = families.setdefault(name, GaugeMetricFamily(f"sglang:{name}", text, labels=list(labels)))
                family.add_metric(list(labels.values()), value)
        yield from families.values()
        yield dropped_lines_metric()
        text = "Sequences that failed because their logits were not finite."
        non_finite = CounterMetricFamily("sglang:num_non_finite_requests_total", text, labels=["model_name"])
        non_finite.add_metric([labels["model_name"]], sum(stats.non_finite_requests for stats in worker.stats()))
        yield non_finite
        for field, text in _DRAFT_COUNTERS.items():
            total = CounterMetricFamily(f"baton:spec_{field}_total", text, labels=["model_name"])
            total.add_metric([labels["model_name"]], sum(getattr(state, field) for state in worker.stats()))
            yield total
        for field, (name, text) in _TIER_METRICS.items() if worker.model.config.enable_hierarchical_cache else ():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            by_tier = kind(f"sglang:{name}", text, labels=["model_name", "tier"])
            for tier, stats in worker.tier_stats().items():
                by_tier.add_metric([labels["model_name"], tier], stats[field])
            yield by_tier

    def _load(self, replica: int, stats: CoreStats) -> Json:
        worker, sizes = self._worker, self._worker.model.sizes
        fuller_share = max(stats.used_pages / stats.total_pages, stats.used_tail_pages / max(stats.total_tail_pages, 1))
        used_tokens, now_s = round(fuller_share * sizes.pool_tokens), time.monotonic()
        first_second = int(now_s) - _THROUGHPUT_WINDOW_S
        recent_tokens = sum(count for second, count in self._recent_tokens if second >= first_second)
        recent_prompt_tokens = sum(length for _, length in self._recent_prompts)
        return {
            "dp_rank": replica,
            "num_running_reqs": stats.running_requests,
            "num_waiting_reqs": stats.waiting_requests,
            "num_waiting_uncached_tokens": stats.waiting_tokens,
            "num_total_reqs": stats.running_requests + stats.waiting_requests,
            "num_used_tokens": used_tokens,
            "num_total_tokens": used_tokens + stats.waiting_tokens,
            "max_total_num_tokens": sizes.pool_tokens,
            "max_running_requests": sizes.max_running_requests,
            "token_usage": used_tokens / sizes.pool_tokens,
            "gen_throughput": recent_tokens / (now_s - first_second) / len(worker.loops),
            "cache_hit_rate": sum(cached for cached, _ in self._recent_prompts) / max(recent_prompt_tokens, 1),
            "utilization": max(stats.running_requests / sizes.max_running_requests, used_tokens / sizes.pool_tokens),
            "disaggregation": {
                "mode": worker.disaggregation_mode,
                "prefill_prealloc_queue_reqs": stats.sending_handoffs - stats.reserved_sends,
                "prefill_inflight_queue_reqs": stats.reserved_sends,
                "decode_prealloc_queue_reqs": stats.receiving_handoffs - stats.reserved_receives,
                "decode_transfer_queue_reqs": stats.reserved_receives,
                "decode_retracted_queue_reqs": stats.retracted_requests,
            },
        }

    def _gauges(self, load: Json) -> dict[str, tuple[str, float]]:
        sizes, queues = self._worker.model.sizes, load["disaggregation"]
        return {
            "num_running_reqs": ("Sequences that hold KV pages.", load["num_running_reqs"]),
            "num_queue_reqs": ("Sequences that wait for pages.", load["num_waiting_reqs"]),
            "num_retracted_reqs": (
                "Waiting sequences that gave up their pages.",
                queues["decode_retracted_queue_reqs"],
            ),
            "num_used_tokens": ("KV tokens that cannot be evicted.", load["num_used_tokens"]),
            "max_total_num_tokens": ("Tokens in the KV pool.", sizes.pool_tokens),
            "token_usage": ("Share of the KV pool that cannot be evicted.", load["token_usage"]),
            "gen_throughput": ("Tokens generated per second, over the last few seconds.", load["gen_throughput"]),
            "cache_hit_rate": ("Share of recent prompt tokens that were cached.", load["cache_hit_rate"]),
            "utilization": ("The fuller of the batch and the KV pool.", load["utilization"]),
            "page_size": ("Tokens in a page.", sizes.layout.page_size),
            "num_pages": ("Pages in the KV pool.", sizes.pool.page_count),
            "num_prefill_bootstrap_queue_reqs": (
                "Prompts that wait for decode.",
                queues["prefill_prealloc_queue_reqs"],
            ),
            "num_prefill_prealloc_queue_reqs": (
                "Prompts that wait for decode (SGLang's older name).",
                queues["prefill_prealloc_queue_reqs"],
            ),
            "num_prefill_inflight_queue_reqs": (
                "Prompts being computed or sent.",
                queues["prefill_inflight_queue_reqs"],
            ),
            "num_decode_prealloc_queue_reqs": ("Handoffs without pages yet.", queues["decode_prealloc_queue_reqs"]),
            "num_decode_transfer_queue_reqs": ("Handoffs being received.", queues["decode_transfer_queue_reqs"]),
        }


def _speculation_gauges(stats: CoreStats) -> dict[str, tuple[str, float]]:
    length = 1 + stats.accepted_tokens / stats.verifications if stats.verifications else 0
    return {
        "spec_accept_length": ("Mean tokens that a sequence got from a step that checked its drafts.", length),
        "spec_accept_rate": ("Share of draft tokens accepted.", stats.accepted_tokens / max(stats.drafted_tokens, 1)),
    }
