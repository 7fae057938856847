"""A request as the core sees it, and its outputs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from baton.core.slo import Slo
from baton.core.step import LogprobOptions, Logprobs, Sampling, Tile

FinishReason = Literal["stop", "length", "abort"]
# Stages that no output reveals: a request was given pages, or a prompt to be handed off was computed.
Milestone = Literal["admitted", "computed"]

# The status of a `Failure` caused by an abort. Clients see it as a finish reason, not as an error.
ABORTED = 499
# The status of a request whose logits are not finite. Any worker would compute the same, so routers must not retry it.
NON_FINITE = 422


class Namespace(NamedTuple):
    """Partitions the prefix cache: equal tokens share KV only within one namespace.

    The field names are hashed into the keys of stored pages, so they must not change.
    """

    cache_salt: str = ""
    extra_key: str = ""
    embeddings_digest: bytes = b""
    tenant: bytes = b""  # a digest of the caller's API key
    adapter_digest: bytes = b""


class ImageDigest(NamedTuple):
    """All images have the same tokens, so their content must be part of the keys of the pages from here on."""

    start: int  # the position of the image's first embedding
    digest: bytes


class MaskedDraft(NamedTuple):
    """A draft token that a grammar allows, and that does not complete it."""

    token: int
    allowed: bytes  # the mask after it
    is_forced: bool  # the grammar allows no other token there


class Constraint(Protocol):
    """One sequence's grammar matcher, for structured output. It runs in another process, so results come late."""

    is_complete: bool  # nothing can follow
    is_fast: bool  # its latest mask came so soon that a step may start without the next

    def advance(self, token: int) -> None: ...

    def poll(self) -> bool:
        """Whether `allowed` and `is_complete` reflect all tokens so far. If not, this requests them."""

    def allowed(self) -> bytes:
        """The token mask: a bit for each token that may come next."""

    def propose(self, drafts: list[int], most: int) -> None:
        """Has the next `poll` look ahead by up to `most` tokens, along these drafts and whatever the grammar forces."""

    def lookahead(self) -> Sequence[MaskedDraft]:
        """What that found after the tokens so far."""

    def release(self) -> None:
        """Cancel the matcher's work and free its memory, until the next `poll`."""


class Request(Struct, frozen=True, kw_only=True):
    """One sequence to generate. Every API makes one of these for each choice of a call."""

    id: str
    prompt: Sequence[int]
    max_new_tokens: int
    min_new_tokens: int = 0  # stop tokens are banned until there are this many
    sampling: Sampling = Sampling()
    seed: int = 0
    choice: int = 0  # the index among a prompt's `n` samples; each has its own random numbers
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: LogprobOptions | None = None
    score_from: int | None = None  # the first prompt position, from 1, whose log probability is wanted
    constraint: Constraint | None = None
    embeddings: bytes = b""  # float32 input embeddings, which replace those of the prompt's tokens
    tiles: tuple[Tile, ...] = ()  # of the prompt's images
    images: tuple[ImageDigest, ...] = ()
    token_types: Sequence[int] = ()  # of the prompt, as in `Segment`
    adapter: int = 0  # the LoRA adapter's number, as in `Segment`
    namespace: Namespace = Namespace()
    priority: int = 0
    slo: Slo | None = None
    arrival_s: float = 0.0  # on the clock that steps are planned by
    prediction: Sequence[int] = ()  # what the caller expects the answer to resemble; a source of drafts
    # On failover, what the lost worker generated. All but the last token are prefilled, and the last is replayed.
    earlier_output: Sequence[int] = ()


class PromptReport(Struct, frozen=True):
    """Where the prompt's KV came from, and the prompt's log probabilities."""

    cached_tokens: int = 0
    transferred_tokens: int = 0
    logprobs: Sequence[Logprobs] = ()  # from `Request.score_from` on, and then of the earlier output


class DraftCounts(Struct, frozen=True):
    steps: int = 0  # that checked drafts
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def after_step(self, drafted_tokens: int, accepted_tokens: int) -> "DraftCounts":
        return DraftCounts(self.steps + 1, self.drafted_tokens + drafted_tokens, self.accepted_tokens + accepted_tokens)


class Output(Struct, frozen=True, gc=False):
    request_id: str
    token: int | None  # None only when no new tokens were asked for; the next position still has `logprobs`
    logprobs: Logprobs | None
    finish: FinishReason | None
    prompt: PromptReport  # the same in every output of a request
    retractions: int
    drafts: DraftCounts = DraftCounts()  # so far


class MilestoneReached(Struct, frozen=True, gc=False):
    """An effect that lets the engine time a request's stages, since the core has no clock."""

    request_id: str
    milestone: Milestone


class Failure(Struct, frozen=True):
    """The request has ended without an answer."""

    request_id: str
    message: str
    status: int
