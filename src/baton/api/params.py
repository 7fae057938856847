"""The generation options that all dialects share. A null takes the default."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, cast

from msgspec import Meta, Struct, structs

from baton import limits
from baton.errors import RequestError

TokenId = Annotated[int, Meta(ge=0)]
TokenCount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenList = Annotated[list[TokenId], Meta(max_length=limits.MAX_LISTED_TOKENS)]
TopCount = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Name = Annotated[str, Meta(max_length=limits.MAX_NAME_CHARS)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Unsupported = Annotated[Any, Meta(description="Not supported: refused unless it is empty.")]


class Body(Struct):
    """An option that is known and cannot be honoured is refused, so that nobody relies on it unawares."""

    def __post_init__(self) -> None:
        for name in _unsupported_fields(type(self)):
            value = getattr(self, name)
            if any(value) if isinstance(value, list) else value:
                raise RequestError(f"{name} is not supported", field=name)


@cache
def _unsupported_fields(kind: type[Body]) -> list[str]:
    return [field.name for field in structs.fields(kind) if field.type == Unsupported]


class GenerationParams(Body, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=limits.MAX_SAMPLES)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: (
        Annotated[dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=limits.MAX_LISTED_TOKENS)]
        | None
    ) = None
    seed: int | None = None
    sampling_seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    stop_token_ids: TokenList | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None  # as in SGLang, it means nothing to a `tokenizer.json`
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    stream_interval: Annotated[int, Meta(ge=0, le=1)] | None = None  # every token is sent as it is made
    structural_tag: Unsupported = None
    stop_regex: Unsupported = None
    custom_params: Unsupported = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampling_seed is not None:
            self.seed = self.sampling_seed


def split_prompts(value: str | Sequence[int | str | list[int]], field: str) -> list[str | list[int]]:
    """One text, one list of token ids, or a list of those."""
    if isinstance(value, str):
        return [value]
    if (
        len(value) > limits.MAX_TOKEN_IDS
        or sum(len(item) for item in value if type(item) is list) > limits.MAX_TOKEN_IDS
    ):
        raise RequestError(f"{field} is over the limit of {limits.MAX_TOKEN_IDS} token ids in all", field=field)
    token_count = sum(isinstance(item, int) for item in value)
    if token_count == len(value):
        return [cast(list[int], value)]
    if token_count:
        raise RequestError(f"{field} mixes token ids with prompts", field=field)
    return cast(list[str | list[int]], value)
