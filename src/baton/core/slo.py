"""The service-level objective (SLO): latency limits for each request."""

import math
from dataclasses import dataclass
from functools import lru_cache

_NAMES = ("ttft", "itl", "tpot", "e2e")
_MOST_S = 10.0**6


@dataclass(frozen=True)
class Slo:
    """A limit that is not named is infinite."""

    ttft_s: float = math.inf  # from arrival to the first token
    itl_s: float = math.inf  # the request's 99th-percentile gap between tokens
    tpot_s: float = math.inf  # its mean gap
    e2e_s: float = math.inf  # from arrival to the last token

    @classmethod
    @lru_cache(16)
    def parse(cls, text: str) -> "Slo":
        limits_s: dict[str, float] = {}
        for part in text.lower().split(","):
            name, _, time = (each.strip() for each in part.replace(":", "=").partition("="))
            number, per_s = (time[:-2], 1000) if time.endswith("ms") else (time[:-1], 1)
            is_number = time.endswith("s") and number.strip().replace(".", "", 1).isdecimal()
            if not (name in _NAMES and is_number and 0 < float(number) / per_s <= _MOST_S):
                remedy = f"give ttft, itl, tpot or e2e a time above 0 in s or ms, as in {DEFAULT_SLO}"
                raise ValueError(f"{part!r} is not a limit; {remedy}")
            if f"{name}_s" in limits_s:
                raise ValueError(f"{name} has two limits; give one")
            limits_s[f"{name}_s"] = float(number) / per_s
        return cls(**limits_s)

    def __str__(self) -> str:
        return ",".join(
            f"{name.removesuffix('_s')}=" + (f"{limit_s:g}s" if limit_s >= 1 else f"{1000 * limit_s:g}ms")
            for name, limit_s in vars(self).items()
            if limit_s < math.inf
        )

    @property
    def first_token_s(self) -> float:
        return min(self.ttft_s, self.e2e_s)

    @property
    def gap_s(self) -> float:
        return min(self.itl_s, self.tpot_s)

    def miss(self, first_token_s: float, p99_gap_s: float, mean_gap_s: float, total_s: float) -> str | None:
        """The first limit that a request with these times broke."""
        times_s = first_token_s, p99_gap_s, mean_gap_s, total_s
        over = (name for name, time_s in zip(_NAMES, times_s, strict=True) if time_s > getattr(self, f"{name}_s"))
        return next((f"over the {name} limit" for name in over), None)


DEFAULT_SLO = Slo(ttft_s=2.0, itl_s=0.1)
