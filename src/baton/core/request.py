"""The one request type, and what a request gives back."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from baton.core.step import LogprobOptions, Logprobs, Sampling

FinishReason = Literal["stop", "length"]


class Request(Struct, frozen=True, kw_only=True):
    """One sequence to generate. Every dialect of the API becomes one of these for each choice."""

    id: str
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling = Sampling()
    seed: int = 0
    choice: int = 0  # which of a prompt's samples this is; each has its own draws
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: LogprobOptions | None = None
    score_from: int | None = None  # the first prompt position, from 1, whose log probability is wanted


class PromptReport(Struct, frozen=True):
    """How the prompt was read."""

    cached_tokens: int = 0
    transferred_tokens: int = 0
    logprobs: Sequence[Logprobs] = ()  # from `Request.score_from` on


class Output(Struct, frozen=True):
    request_id: str
    token: int | None  # None only when no new tokens were asked for
    logprobs: Logprobs | None
    finish: FinishReason | None
    prompt: PromptReport  # the same in every output of a request
    retractions: int


class Failure(Struct, frozen=True):
    """The request has ended without an answer."""

    request_id: str
    message: str
    status: int
