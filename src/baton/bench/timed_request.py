"""One timed request."""

import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from baton.errors import RequestError
from baton.http.client import Client


@dataclass(frozen=True)
class TokenTimes:
    output_tokens: int
    sent_s: float
    arrivals_s: list[float]  # of the stream's events, which should be one for each token

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals_s)]


def completion_body(model: str, prompt: list[int] | str, output_tokens: int) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": prompt,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


class TimedClient:
    def __init__(self, client: Client) -> None:
        self.url = client.url
        self.model = client.model_name()
        self._client = client

    def complete(self, prompt: list[int], output_tokens: int) -> TokenTimes:
        body = completion_body(self.model, prompt, output_tokens)
        sent_s, arrivals_s, reported_tokens = time.perf_counter(), [], None
        for event in self._client.stream("/v1/completions", body):
            if event.get("choices"):
                arrivals_s.append(time.perf_counter())
            if event.get("usage"):
                reported_tokens = event["usage"].get("completion_tokens")
        made_tokens = len(arrivals_s) if reported_tokens is None else reported_tokens
        if made_tokens != output_tokens or not arrivals_s:
            raise RequestError(f"it made {made_tokens} tokens of {output_tokens}, so it may not honour ignore_eos")
        return TokenTimes(output_tokens, sent_s, arrivals_s[:output_tokens])  # some add a closing event
