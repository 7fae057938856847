"""The one request type, and what a request gives back."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from baton.core.step import LogprobOptions, Logprobs, Sampling, Tile

FinishReason = Literal["stop", "length", "abort"]
# A request has been given pages, or a prompt that is to be handed off has been computed. No output tells of either.
Milestone = Literal["admitted", "computed"]

# The status of a `Failure` that was asked for, which clients see as a finish reason and not as an error.
ABORTED = 499
# The status of a request whose logits are not finite. Any worker would compute the same, so routers must not retry it.
NON_FINITE = 422


class Namespace(NamedTuple):
    """Equal tokens share KV only within one of these."""

    cache_salt: str = ""
    extra_key: str = ""
    embeddings_digest: bytes = b""
    tenant: bytes = b""  # a digest of the caller's API key
    adapter_digest: bytes = b""
    images_digest: bytes = b""


class Constraint(Protocol):
    """A grammar, and one sequence's place in it. What follows from a token is worked out elsewhere, and takes time."""

    is_complete: bool  # nothing can follow

    def advance(self, token: int) -> None: ...

    def poll(self) -> bool:
        """Whether `allowed` and `is_complete` hold for all the tokens so far. If not, they are asked for."""

    def allowed(self) -> bytes:
        """A bit for each token that may come next."""

    def release(self) -> None:
        """End all work on it, and free what is kept for it, until the next `poll`."""


class Request(Struct, frozen=True, kw_only=True):
    """One sequence to generate. Every dialect of the API becomes one of these for each choice."""

    id: str
    prompt: Sequence[int]
    max_new_tokens: int
    min_new_tokens: int = 0  # stop tokens are banned until there are this many
    sampling: Sampling = Sampling()
    seed: int = 0
    choice: int = 0  # which of a prompt's samples this is; each has its own draws
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: LogprobOptions | None = None
    score_from: int | None = None  # the first prompt position, from 1, whose log probability is wanted
    constraint: Constraint | None = None
    embeddings: bytes = b""  # float32 rows that stand for the prompt's tokens
    tiles: tuple[Tile, ...] = ()  # of the prompt's images
    adapter: int = 0  # as in `Segment`
    namespace: Namespace = Namespace()
    priority: int = 0
    # Made by a worker that was lost. All but the last are read like a prompt, and the last is made again.
    earlier_output: Sequence[int] = ()


class PromptReport(Struct, frozen=True):
    """How the prompt was read."""

    cached_tokens: int = 0
    transferred_tokens: int = 0
    logprobs: Sequence[Logprobs] = ()  # from `Request.score_from` on, and then of the earlier output


class Output(Struct, frozen=True, gc=False):
    request_id: str
    token: int | None  # None only when no new tokens were asked for; the next position still has `logprobs`
    logprobs: Logprobs | None
    finish: FinishReason | None
    prompt: PromptReport  # the same in every output of a request
    retractions: int


class MilestoneReached(Struct, frozen=True, gc=False):
    """An effect that lets the engine time a request's stages, since the core has no clock."""

    request_id: str
    milestone: Milestone


class Failure(Struct, frozen=True):
    """The request has ended without an answer."""

    request_id: str
    message: str
    status: int
