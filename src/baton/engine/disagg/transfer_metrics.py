"""Prometheus histograms of the KV transfers that a worker sends, under SGLang's names."""

from prometheus_client import Histogram

_BUCKETS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2, 4, 7)]


class TransferMetrics:
    def __init__(self, model_name: str) -> None:
        self.histograms = [  # for the server to add to its registry
            Histogram(f"sglang:{name}", text, ["model_name"], registry=None, buckets=_BUCKETS)
            for name, text in (
                ("kv_transfer_latency_ms", "Time to send the KV pages of one prefill chunk."),
                ("kv_transfer_speed_gb_s", "Speed of sending the KV pages of one prefill chunk."),
            )
        ]
        self._latency, self._speed = (histogram.labels(model_name) for histogram in self.histograms)

    def observe(self, size_bytes: int, seconds: float) -> None:
        self._latency.observe(1000 * seconds)
        self._speed.observe(size_bytes / 1e9 / max(seconds, 1e-9))
