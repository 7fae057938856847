"""What the core asks of a backend, and what comes back.

A step is one forward pass. Its rows are the tokens of its segments, in order.
"""

from collections.abc import Sequence

from msgspec import Raw, Struct, msgpack

NO_PAGE = -1
# The grammar mask after a `pending_token`. The forward pass runs without it, and `StepMasks` brings it for sampling.
PENDING_MASK = b""
USUAL_CORE_WEIGHT, MOST_CORE_WEIGHT = 4, 8
ROTARY_AXES = 3  # time, height and width

_NO_ENTRIES = Raw(msgpack.encode(()))
_TOP_DECODER = msgpack.Decoder(tuple[tuple[int, float], ...])
_REQUESTED_DECODER = msgpack.Decoder(tuple[float, ...])


def pending_token(sample_row_index: int) -> int:
    """A placeholder for the token that a sample row of the previous step has yet to produce.

    The backend fills it in, so a step can be planned before the one ahead of it has ended (overlap scheduling).
    """
    return -1 - sample_row_index


class Sampling(Struct, frozen=True):
    """How logits become a token: penalties, bias, temperature, top-k, top-p and min-p, in that order."""

    temperature: float = 1.0  # 0 takes the largest logit, and the lowest id among equals
    top_k: int = -1  # -1 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the output
    frequency_penalty: float = 0.0  # over the output
    presence_penalty: float = 0.0  # over the output
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0


class LogprobOptions(Struct, frozen=True):
    """What to report beside a token's own log probability."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    hidden_state: bool = False

    @property
    def logprobs_per_token(self) -> int:
        return 1 + self.top + len(self.token_ids)


class Logprobs(Struct, frozen=True, array_like=True, gc=False):
    """The model's own log probabilities at one position, before anything in `Sampling` changes them.

    Alternatives stay encoded until they are read. As objects they would take ten times the memory, and a message
    with millions of them would stall the event loop that decodes it.
    """

    chosen: float
    packed_top: Raw = _NO_ENTRIES
    packed_requested: Raw = _NO_ENTRIES
    hidden_state: bytes = b""  # the float32 input of the output head that gave them

    @classmethod
    def pack(
        cls, chosen: float, top: Sequence[tuple[int, float]], requested: Sequence[float], hidden_state: bytes
    ) -> "Logprobs":
        return cls(chosen, _pack(top), _pack(requested), hidden_state)

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        """(token, log probability), likeliest first, then by id."""
        return _TOP_DECODER.decode(self.packed_top)

    @property
    def requested(self) -> tuple[float, ...]:
        """In the order of `LogprobOptions.token_ids`."""
        return _REQUESTED_DECODER.decode(self.packed_requested)


def _pack(entries: Sequence[object]) -> Raw:
    return Raw(msgpack.encode(entries)) if entries else _NO_ENTRIES


class Tile(Struct, frozen=True):
    """An image or a square of one, from which the vision encoder makes the embeddings of consecutive prompt tokens."""

    start: int  # the position of the first
    token_count: int
    pixels: bytes  # [row][column][red, green, blue]
    columns: int = 0  # of its tokens, if they take their rotary positions from their grid (M-RoPE)


class Segment(Struct, frozen=True):
    """Consecutive tokens of one sequence."""

    start: int  # the position of the first token; KV before it is in `pages` already
    tokens: Sequence[int]  # may end in a `pending_token`
    pages: Sequence[int]  # the sequence's pages from position 0, at least as far as its last token
    embeddings: bytes = b""  # float32 rows that replace the embeddings of its leading tokens, or of `embedded_rows`
    # Parallel to `pages` if the model has state pages, with `NO_PAGE` where none is needed. A sliding-window layer
    # has a page for each token of the segment, and for each token in the first one's window. A recurrent layer
    # resumes from the page of token `start - 1`, and saves its state in every page that the segment's tokens have.
    # The last token always has one.
    state_pages: Sequence[int] = ()
    adapter: int = 0  # the LoRA adapter's number in the runner, or 0 for the base model
    tiles: tuple[Tile, ...] = ()  # the image tiles that overlap its tokens
    # For M-RoPE, each token's position along each axis. If empty, all are the token's position in the sequence.
    rotary_positions: Sequence[int] = ()
    token_types: Sequence[int] = ()  # 1 for each token of a pair's second text. If empty, all are 0
    # Indices into `tokens`, one for each row of `embeddings`. Such rows may go on with columns for `given_embeddings`.
    embedded_rows: Sequence[int] = ()
    # A recurrent state cannot be rewound. So if the last tokens are drafts, each has a page here for the state after
    # it, and `state_pages` is written as if the segment ended before them.
    draft_state_pages: Sequence[int] = ()


class SampleRow(Struct, frozen=True):
    """One row whose logits are needed. Other rows skip the LM head."""

    row: int
    sampling: Sampling
    draw: float = 0.0  # in [0, 1): the point of the cumulative distribution, in id order, to take
    history: Sequence[int] = ()  # prompt and output so far, if penalties need it; may end in a pending token
    prompt_length: int = 0  # where the output starts in `history`
    banned: Sequence[int] = ()
    allowed: bytes | None = None  # a bit for each token, lowest bit first; None allows all; or `PENDING_MASK`
    given_token: int | None = None  # score this token instead of choosing one
    logprobs: LogprobOptions | None = None


class StepPlan(Struct, frozen=True):
    """One batch. An empty one only runs this rank's experts for other replicas, and pending tokens skip it."""

    segments: tuple[Segment, ...]
    sample_rows: tuple[SampleRow, ...]
    is_for_draft_head: bool = False  # which runs in place of the model, on the last pipeline stage alone
    core_weight: int | None = None  # the worker's claim on cores that it shares, from this step on

    @property
    def rows(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


class DraftStep(Struct, frozen=True):
    """An effect: a step of the draft model or of the draft head."""

    plan: StepPlan


class StepMasks(Struct, frozen=True):
    """An effect: a step's pending masks, in the order of its sample rows. Empty for a row that is no longer wanted."""

    masks: list[bytes]


class StepResult(Struct, frozen=True):
    """`tokens` and `logprobs` have an entry for each sample row."""

    tokens: list[int]
    logprobs: list[Logprobs | None]
    # Rows whose hidden state or logits hold NaN or infinity. Their segments' results and KV are worthless.
    non_finite_rows: list[int] = []
